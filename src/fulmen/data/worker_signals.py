"""Workers must outlast a signal to the whole job, because the run needs its batches until it has saved."""

import faulthandler
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import Any

_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP}
_SECONDS_OF_GRACE = 3
SHOW_STACK = signal.SIGURG  # It makes a worker print its stack to stderr. Any other process ignores it.


def outlast_signals(worker: int, then: Callable[[int], None] | None = None) -> None:
    """Make this worker deaf to the job's signals. It still ends when its loader says so, or its parent is gone.

    Example:
        DataLoader(dataset, num_workers=2, worker_init_fn=outlast_signals)
    """
    parent = getattr(multiprocessing.parent_process(), "pid", None)
    os.setpgid(0, 0)
    faulthandler.register(SHOW_STACK, file=2, all_threads=True)
    if sys.platform == "linux":  # Elsewhere Python cannot tell who sent a signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=_obey_only_the_parent, args=(parent,), daemon=True).start()
        _spare_child_processes()
    threading.Thread(target=_end_with_the_parent, args=(parent,), daemon=True).start()
    if then:
        then(worker)


def context_for_workers(given: BaseContext | None) -> BaseContext | None:
    """Return the context to start workers in: the given one, but "spawn" in place of "forkserver".

    A signal to the job would end the fork server, and torch would then take its workers for dead.
    """
    default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    method = given.get_start_method() if given else default
    return multiprocessing.get_context("spawn") if method == "forkserver" else given


def _obey_only_the_parent(parent: int | None) -> None:
    """Wait for the parent's SIGTERM. Only a blocked signal tells its sender, so a handler would not do."""
    while (received := signal.sigwaitinfo(_SIGNALS)).si_pid != parent or received.si_signo != signal.SIGTERM:
        pass
    time.sleep(_SECONDS_OF_GRACE)  # The parent may only be passing a signal on to all its children.
    os._exit(0)


def _end_with_the_parent(parent: int | None) -> None:
    """End a worker whose parent was killed. Left to itself, it would wait for its last batches to be read."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(0)


def _spare_child_processes() -> None:
    """Keep the processes that a dataset starts from inheriting the blocked signals, or nobody could end them."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_unblocked(*args: Any, **kwargs: Any) -> None:
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        try:
            start(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    for number in _SIGNALS:  # A handler covers that moment. Unlike SIG_IGN, a new program does not inherit it.
        signal.signal(number, lambda *_: None)
    subprocess.Popen.__init__ = start_unblocked  # type: ignore[method-assign]
    os.register_at_fork(after_in_child=_hear_signals_again)


def _hear_signals_again() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
