"""What fulmen says. It goes through loguru, whose sinks belong to the user."""

import functools

from lightning.pytorch.utilities import rank_zero_only
from loguru import logger


@rank_zero_only
def info(text: str) -> None:
    logger.opt(depth=2).info(text)


@rank_zero_only
def warn(text: str) -> None:
    logger.opt(depth=2).warning(text)


def info_from_this_rank(text: str) -> None:
    """For what rank 0 cannot know."""
    logger.opt(depth=1).info(text)


@functools.cache
def warn_once(text: str) -> None:
    warn(text)
