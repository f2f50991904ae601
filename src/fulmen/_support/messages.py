"""What fulmen says. It goes through loguru, whose sinks belong to the user."""

import contextlib
from collections.abc import Iterator

from lightning.pytorch.utilities import rank_zero_only
from loguru import logger

_warned: set[str] = set()
_captured: list[list[str]] = []


@rank_zero_only
def info(text: str) -> None:
    if not _captured:
        logger.opt(depth=2).info(text)


@rank_zero_only
def warn(text: str) -> None:
    if _captured:
        _captured[-1].append(text)
    else:
        logger.opt(depth=2).warning(text)


def info_from_this_rank(text: str) -> None:
    """For what rank 0 cannot know."""
    logger.opt(depth=1).info(text)


def warn_from_this_rank(text: str) -> None:
    logger.opt(depth=1).warning(text)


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
