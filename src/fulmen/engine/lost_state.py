"""This file deals with attributes that training changes and no checkpoint can hold, such as a list of own objects.

They are not lost if `on_load_checkpoint` sets them, or if the hooks at the start of an epoch or a validation make them
anew. Both are observed. Otherwise a resume is refused.
"""

import contextlib
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from lightning.pytorch import LightningModule

from fulmen._support import messages, values
from fulmen.engine.attributes import names_set_by_user

HOW_TO_KEEP = "Save it in on_save_checkpoint, and restore it in on_load_checkpoint."


@contextlib.contextmanager
def noting_resets(module: LightningModule) -> Iterator[set[str]]:
    """Yield a set that afterwards names the attributes which the block has set, has refilled or has left empty."""
    before = {name: (value, _items_of(value)) for name, value in _attributes_of(module).items()}
    names: set[str] = set()
    yield names
    for name, value in _attributes_of(module).items():
        earlier, items = before.get(name, (None, []))
        is_refilled = bool(items) and set(map(id, items)).isdisjoint(map(id, _items_of(value)))
        if value is not earlier or is_refilled or (type(value) in values.CONTAINERS and not value):
            names.add(name)


@contextlib.contextmanager
def noting_changes(module: LightningModule, names: set[str]) -> Iterator[None]:
    """Add to `names` the attributes that the block sets, or changes in place."""
    before = {name: (value, values.signature(value)) for name, value in _attributes_of(module).items()}
    yield
    for name, value in _attributes_of(module).items():
        if name not in before or value is not before[name][0] or values.signature(value) != before[name][1]:
            names.add(name)


def _has_own(module: LightningModule, hook: str) -> bool:
    """Say whether the user's class has this checkpoint hook. fulmen wraps both hooks, whether or not it has."""
    return inspect.unwrap(getattr(type(module), hook)) is not getattr(LightningModule, hook)


def give_notice(module: LightningModule, phrases: Iterable[str]) -> None:
    """Warn at the first save that leaves something out, while the user can still mend what the checkpoints hold."""
    if not _has_own(module, "on_load_checkpoint"):
        text = f"{'; '.join(phrases)}, which no checkpoint can hold, so a resume will be refused. {HOW_TO_KEEP}"
        messages.warn_once(text, topic="state that no checkpoint holds")


def saves_for_itself(module: LightningModule) -> bool:
    """Say whether the module has both checkpoint hooks, and so may restore state in ways that cannot be seen."""
    return _has_own(module, "on_save_checkpoint") and _has_own(module, "on_load_checkpoint")


def describe(left_out_by_rank: Iterable[Mapping[str, str]], restored: Collection[str]) -> str:
    """Say what is lost on any rank, or return an empty text if nothing is."""
    lost = {text for left_out in left_out_by_rank for name, text in left_out.items() if name not in restored}
    if not lost:
        return ""
    return f"The checkpoint lacks state that the run had changed, which would start again: {'; '.join(sorted(lost))}."


def _attributes_of(module: LightningModule) -> dict[str, Any]:
    return {name: vars(module)[name] for name in names_set_by_user(module)}


def _items_of(value: Any) -> list[Any]:
    if type(value) not in values.CONTAINERS:
        return []
    return list(value.values() if isinstance(value, dict) else value)
