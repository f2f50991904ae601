"""The options of `fit` and `create_trainer` that are fulmen's own, checked before anything is written."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from fulmen._support import config as configs
from fulmen._support.monitor import parse_mode
from fulmen._support.names import unknown

_TRAINER_FLAGS = list(inspect.signature(Trainer.__init__).parameters)[1:]


@dataclass
class Options:
    run_dir: Path
    seed: int | None
    monitor: str | None
    mode: str | None
    patience: int | None
    save_every: int | timedelta | None
    keep_last: int | None
    resume_hparams: str
    sharded_checkpoints: bool
    config: dict[str, Any]

    @property
    def checkpoints(self) -> Path:
        return self.run_dir / "checkpoints"


def parse_options(**given: Any) -> Options:
    monitor = None if configs.is_none(given["monitor"]) else str(given["monitor"]).strip()
    for name in ("patience", "mode"):
        if monitor is None and not configs.is_none(given[name]):
            raise ValueError(f"{name}: needs a value to watch. Pass one, such as monitor='val_loss'.")
    config = configs.plain({} if given["config"] is None else given["config"])
    if not isinstance(config, dict):
        raise ValueError(f"config: expected a mapping, got {type(given['config']).__name__}.")
    seed, save_every = configs.optional_count(given["seed"], "seed", minimum=0), given["save_every"]
    if seed is not None and seed >= 2**32:
        raise ValueError(f"seed: must be below 2**32, got {seed}.")
    return Options(
        run_dir=configs.folder(given["run_dir"], "run_dir"),
        seed=seed,
        monitor=monitor,
        mode=parse_mode(given["mode"], "mode"),
        patience=configs.optional_count(given["patience"], "patience", minimum=0),
        save_every=save_every
        if isinstance(save_every, timedelta)
        else configs.optional_count(save_every, "save_every"),
        keep_last=configs.optional_count(given["keep_last"], "keep_last"),
        resume_hparams=configs.choice(given["resume_hparams"], "resume_hparams", ("checkpoint", "config")),
        sharded_checkpoints=configs.flag(given["sharded_checkpoints"], "sharded_checkpoints"),
        config=config,
    )


def parse_trainer_flags(flags: Mapping[str, Any], also_known: Iterable[str] = ()) -> dict[str, Any]:
    """A copy, with numbers and switches that a config file gave as text read as such."""
    parsed = {}
    for name, value in flags.items():
        if name not in _TRAINER_FLAGS:
            raise unknown(name, "option", name, [*also_known, *inspect.get_annotations(Options), *_TRAINER_FLAGS])
        value = configs.unwrap(value)
        if isinstance(value, str) and name not in ("precision", "devices", "default_root_dir"):
            number = configs.read_number(value)
            words = {"true": True, "false": False, "none": None, "null": None}
            value = words.get(value.strip().lower(), value.strip()) if number is None else number
        is_count = name.startswith(("max_", "min_", "num_", "log_every", "accumulate"))
        parsed[name] = int(value) if is_count and isinstance(value, float) and value.is_integer() else value
    if parsed.get("enable_checkpointing") is False or parsed.get("barebones"):
        raise ValueError("enable_checkpointing: a run lives by its checkpoints. Without them, use lightning.Trainer.")
    return parsed
