"""`mirror`: the thread that copies a run's folder somewhere else."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from fulmen._support import messages
from fulmen.run.uploads import Uploader, Usurped
from fulmen.run_folder.storage import Storage

_POLL = 1.0  # Seconds, as are the next three.
_LONGEST_PAUSE = 60
_LEAST_WAIT, _LONGEST_WAIT = 30, 1800
_SLOWEST = 5e6  # Bytes a second. The last copy may take as long as it would at this speed.
_TRIES_AT_THE_END = 3


@contextlib.contextmanager
def mirroring(storage: Storage, run_dir: Path) -> Iterator[None]:
    """A thread copies the folder meanwhile. It only looks at the disk, so training never waits for it."""
    uploader, is_over, is_done = Uploader(storage, run_dir, uuid.uuid4().hex), threading.Event(), threading.Event()
    problems: list[str] = []  # Since the last copy that worked.

    def work() -> None:
        tries_left = _TRIES_AT_THE_END
        while tries_left:
            is_last = is_over.is_set()
            try:
                uploader.sync()
                problems.clear()
            except Usurped as error:
                problems.append(str(error))
                messages.warn(f"{error} This run no longer copies to it.")
                return
            except Exception as error:  # noqa: BLE001  # Each driver has errors of its own.
                problems.append(storage.describe(error))
                if len(problems) == 1 and not is_last:
                    messages.warn(
                        f"Could not copy the run to {storage} ({problems[0]}). Training goes on; so do tries."
                    )
            if is_last and not problems:
                is_done.set()
                return
            tries_left -= is_last
            if is_last:
                time.sleep(_POLL)
            else:
                is_over.wait(min(_LONGEST_PAUSE, _POLL * 2 ** min(9, len(problems))))

    thread = threading.Thread(target=work, name="fulmen-mirror", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join(min(_LONGEST_WAIT, _LEAST_WAIT + uploader.bytes_to_send() / _SLOWEST))
        uploader.is_abandoned = True
        if not is_done.is_set():
            cause = problems[-1] if problems else "the copy takes too long"
            messages.warn(f"The mirror {storage} is behind {run_dir} ({cause}). The same call again goes on copying.")
