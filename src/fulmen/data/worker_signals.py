"""Schedulers and terminals signal every process of a job, and the run needs its batches until it has saved."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP}
_SECONDS_OF_GRACE = 3


def outlast_signals(worker: int, then: Callable[[int], None] | None = None) -> None:
    """A `worker_init_fn`. The worker still ends when its loader says so, or when its parent is gone."""
    os.setpgid(0, 0)
    if sys.platform == "linux":  # Elsewhere Python cannot tell who sent a signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=_obey_only_the_parent, daemon=True).start()
    if then:
        then(worker)


def _obey_only_the_parent() -> None:
    parent = getattr(multiprocessing.parent_process(), "pid", None)
    while (received := signal.sigwaitinfo(_SIGNALS)).si_pid != parent or received.si_signo != signal.SIGTERM:
        pass
    time.sleep(_SECONDS_OF_GRACE)  # The parent may only be passing a signal on to all its children.
    os._exit(0)
