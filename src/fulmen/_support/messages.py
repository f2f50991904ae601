"""This file holds what fulmen says. It goes through loguru, whose sinks belong to the user."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only
from loguru import logger

_warned: set[str] = set()
_captured: list[list[str]] = []
_LIBRARIES = ("fulmen", "lightning", "lightning_utilities", "torch", "loguru", "contextlib", "functools", "threading")


def _point_at_the_caller(record: Any) -> None:
    """Make a sink's `name:function:line` show the user's own line, which says more than a place in fulmen."""
    record.update(name="fulmen")
    for frame, line in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES:
            record.update(function=Path(frame.f_code.co_filename).name, line=line)
            return


_logger = logger.patch(_point_at_the_caller)


@rank_zero_only
def info(text: str) -> None:
    if not _captured:
        _logger.info(text)


@rank_zero_only
def warn(text: str) -> None:
    if _captured:
        _captured[-1].append(text)
    else:
        _logger.warning(text)


def advise(text: str) -> None:
    """Name something that is likely a mistake and gives no wrong result. Only `fulmen.check` hears of it."""
    if _captured:
        warn_once(text)


def info_from_this_rank(text: str) -> None:
    """Log from whichever rank calls this, for what rank 0 cannot know."""
    _logger.info(text)


def warn_from_this_rank(text: str) -> None:
    _logger.warning(text)


def warn_once(text: str, *, topic: str | None = None) -> bool:
    """Warn once in a run: once for this text, or once for all texts with this `topic`. It says whether it has."""
    if (topic or text) in _warned:
        return False
    _warned.add(topic or text)
    warn(text)
    return True


def begin_run() -> None:
    """Let `warn_once` give each warning again."""
    _warned.clear()


@contextlib.contextmanager
def captured() -> Iterator[list[str]]:
    """Silence `info` and `warn` inside this context, and yield a list that collects the warnings."""
    warned = set(_warned)
    _captured.append([])
    try:
        yield _captured[-1]
    finally:
        _captured.pop()
        _warned.intersection_update(warned)
