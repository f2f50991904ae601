"""What fulmen says. It goes through loguru, whose sinks belong to the user."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only
from loguru import logger

_warned: set[str] = set()
_captured: list[list[str]] = []
_LIBRARIES = ("fulmen", "lightning", "lightning_utilities", "torch", "loguru", "contextlib", "functools")


def _point_at_the_caller(record: Any) -> None:
    """A sink shows `name:function:line`. The user's own line says more than a place in here."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    theirs = next((f for f in frames if f.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES), None)
    place = {"function": Path(theirs.f_code.co_filename).name, "line": theirs.f_lineno} if theirs else {}
    record.update(name="fulmen", **place)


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


def info_from_this_rank(text: str) -> None:
    """For what rank 0 cannot know."""
    _logger.info(text)


def warn_from_this_rank(text: str) -> None:
    _logger.warning(text)


def warn_once(text: str, *, topic: str | None = None) -> None:
    """Once in a run, for this text or for all with this `topic`."""
    if (topic or text) not in _warned:
        _warned.add(topic or text)
        warn(text)


def begin_run() -> None:
    _warned.clear()


@contextlib.contextmanager
def captured() -> Iterator[list[str]]:
    """Inside, nothing is said. The list gets the warnings."""
    warned = set(_warned)
    _captured.append([])
    try:
        yield _captured[-1]
    finally:
        _captured.pop()
        _warned.intersection_update(warned)
