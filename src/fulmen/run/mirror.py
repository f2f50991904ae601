"""This file runs the thread that copies a run's folder to its `mirror`."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from fulmen._support import messages
from fulmen.run.mirror_claim import Usurped
from fulmen.run.uploads import Uploader
from fulmen.run_folder.storage import Storage

_POLL = 1.0  # Seconds, as are the next three.
_LONGEST_PAUSE = 60
_LEAST_WAIT, _LONGEST_WAIT = 30, 1800
_SLOWEST = 5e6  # Bytes a second. The last copy may take as long as it would at this speed.
_TRIES_AT_THE_END = 3


@contextlib.contextmanager
def mirroring(
    storage: Storage, run_dir: Path, may_begin: Callable[[], bool], damaged: Collection[str]
) -> Iterator[None]:
    """Copy the folder in a thread during the block. The thread only reads the disk, so training never waits.

    It leaves the mirror alone until `may_begin` is true, or the block has ended well. It passes over the `damaged`
    checkpoints.
    """
    thread = _MirrorThread(Uploader(storage, run_dir, damaged), may_begin)
    thread.start()
    try:
        yield
    except BaseException:
        thread.has_work = may_begin()
        raise
    finally:
        thread.finish()


class _MirrorThread(threading.Thread):
    """`_MirrorThread` copies again and again while the run lasts, and once more when it is over."""

    def __init__(self, uploader: Uploader, may_begin: Callable[[], bool]) -> None:
        super().__init__(name="fulmen-mirror", daemon=True)
        self.uploader, self._may_begin = uploader, may_begin
        self.has_work = True
        self._run_is_over = threading.Event()
        self._is_complete = False
        self._problems: list[str] = []  # What has gone wrong since the last copy that worked.

    def run(self) -> None:
        try:
            while not self._run_is_over.is_set():
                if self._may_begin() and not self._try_to_copy() and len(self._problems) == 1:
                    messages.warn(
                        f"Could not copy the run to {self.uploader.storage} ({self._problems[0]}). "
                        "Training goes on; so do tries."
                    )
                self._run_is_over.wait(min(_LONGEST_PAUSE, _POLL * 2 ** min(9, len(self._problems))))
            for _ in range(_TRIES_AT_THE_END):
                if not self.has_work or self._try_to_copy(is_last=True):
                    self._is_complete = True
                    return
                time.sleep(_POLL)
        except Usurped as error:
            self._problems.append(str(error))
            messages.warn(f"{error} This run no longer copies to it.")

    def finish(self) -> None:
        """Wait a limited time for the last copy, and warn if the mirror is still behind."""
        uploader = self.uploader
        self._run_is_over.set()
        self.join(min(_LONGEST_WAIT, _LEAST_WAIT + uploader.bytes_to_send() / _SLOWEST))
        uploader.claim.is_abandoned = True
        if not self._is_complete:
            cause = self._problems[-1] if self._problems else "the copy takes too long"
            messages.warn(
                f"The mirror {uploader.storage} is behind {uploader.run_dir} ({cause}). "
                "The same call again goes on copying."
            )

    def _try_to_copy(self, *, is_last: bool = False) -> bool:
        try:
            self.uploader.sync(is_last=is_last)
        except Usurped:
            raise
        except Exception as error:  # noqa: BLE001  # Each driver has errors of its own.
            self._problems.append(self.uploader.storage.describe(error))
            return False
        self._problems.clear()
        return True
