"""This file makes the ranks say what they are about to do, before a collective that the user's code has asked for."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy

from fulmen._support import lightning
from fulmen._support.ranks import Ranks

_DOINGS = {"all_gather": "calls all_gather", "barrier": "waits at a barrier", "broadcast": "calls broadcast"}


def announce_collectives(strategy: Strategy, ranks: Ranks, undo: contextlib.ExitStack) -> None:
    """Until `undo` closes, a collective that only some ranks call is an error on all of them, and no hang."""
    if ranks.size > 1:
        calls = {
            name: functools.partial(_announced, ranks, what, getattr(strategy, name)) for name, what in _DOINGS.items()
        }
        undo.enter_context(lightning.overriding(strategy, **calls))


def _announced(ranks: Ranks, what: str, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("group") in (None, torch.distributed.group.WORLD):  # Another group leaves some ranks out on purpose.
        ranks.announce(what)
    return collective(*args, **kwargs)
