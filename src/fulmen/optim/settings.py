"""This file holds an entry's settings as plain values, for saving them and for telling what has changed since."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from fulmen._support.config import plain
from fulmen.optim.forms import Form, name_of
from fulmen.optim.spec import SCHEDULERS, Entry, parse_scheduler

_TIMING = ("interval", "scheduler_frequency", "frequency", "gradient_clip_val", "gradient_clip_algorithm")


def settings_of(entry: Entry) -> dict[str, Any]:
    spec = entry.scheduler
    return plain(
        {
            "optimizer": _form(entry.optimizer) | dict(entry.optimizer.own),
            "scheduler": spec and _form(spec.form) | {"warmup": spec.warmup, "monitor": spec.monitor},
            "groups": {group.name: {"lr_scale": group.lr_scale, **group.overrides} for group in entry.groups},
            "layer_decay": entry.layer_decay and entry.layer_decay.rate,
            **{key: getattr(entry, key) for key in _TIMING},
            **({} if entry.closure is None else {"closure": entry.closure}),
        }
    )


def _form(form: Form) -> dict[str, Any]:
    return ({"type": name_of(form.factory)} if form.factory else {}) | dict(form.kwargs)


def differences(saved: Any, now: Any, path: str) -> Iterator[str]:
    if isinstance(saved, Mapping) and isinstance(now, Mapping):
        for key in {**saved, **now}:
            yield from differences(saved.get(key), now.get(key), f"{path}.{key}")
    elif saved != now and repr(saved) != repr(now):  # NaN is not equal to itself.
        yield f"{path} was {saved!r} and is now {now!r}"


def with_saved_timing(entry: Entry, saved: Mapping[str, Any]) -> Entry:
    """Return the entry with those saved settings that are not part of the optimizer's own state."""
    scheduler, path = entry.scheduler, f"{entry.selector.path}.scheduler"
    if saved["scheduler"] != settings_of(entry)["scheduler"]:
        given = saved["scheduler"] or {}
        if given.get("type", "CosineAnnealingLR") not in SCHEDULERS.known or {"lr_lambda", "scale_fn"} & {*given}:
            raise ValueError(
                f"{path}: has changed, and the checkpoint's {given['type']} cannot be rebuilt without its code. "
                "Put it back, or take the new one with fulmen.fit(..., resume_hparams='config')."
            )
        scheduler = parse_scheduler(saved["scheduler"], path)
    return dataclasses.replace(entry, scheduler=scheduler, **{key: saved[key] for key in _TIMING})
