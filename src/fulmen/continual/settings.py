"""This file holds a `ModelUpdater`'s arguments, checked before any work."""

import hashlib
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fulmen._support import config, secrets
from fulmen._support.host_keys import drop_host_specific_keys
from fulmen.continual.memory import POLICIES
from fulmen.continual.mixing import Transforms
from fulmen.engine.engine import engine_of
from fulmen.module import Module
from fulmen.optim.settings import settings_of
from fulmen.optim.spec import parse_optim
from fulmen.run.fit import parse_fit_options
from fulmen.run.options import Options

_OF_THE_MACHINE = ("accelerator", "devices", "num_nodes", "strategy", "save_every", "keep_last")
_OF_THE_CALL = ("on_change", "enable_progress_bar", "enable_model_summary", "logger", "log_every_n_steps")
_REFUSED = {
    "run_dir": "an update runs inside output_state_folder",
    "fast_dev_run": "its one step would be committed as the update",
}
_FOR_RUNS = {  # With their defaults.
    "branch_from": ("None", "an update starts from input_state_folder"),
    "save_frozen": ("True", "its state must have all the weights"),
    "mirror": ("None", "its state is more than one run"),
}


@dataclass(frozen=True)
class Settings:
    """`Settings` holds the parsed arguments. `ModelUpdater` explains each."""

    input: Path | None
    output: Path | None
    memory_size: int
    memory_fraction: float | None
    policy: str
    label_of: Callable[[Any], Any] | None
    max_val_samples: int
    max_val_tasks: int
    for_training: Transforms
    for_testing: Transforms
    for_memory: Transforms
    train_collate: Callable[[list[Any]], Any] | None
    test_collate: Callable[[list[Any]], Any] | None
    batch_size: int | str
    num_workers: int | str
    fit_keywords: dict[str, Any]
    fit_options: Options

    def digest(self, module: Module) -> str:
        """Hash the settings that shape the training. What the code does is the witness's to tell."""
        given = {name: value for name, value in self.fit_keywords.items() if isinstance(value, int | float | str)}
        hparams = secrets.left_out(config.plain(dict(module.hparams)))
        described = [
            sorted((name, value) for name, value in given.items() if name not in (*_OF_THE_MACHINE, *_OF_THE_CALL)),
            [settings_of(entry) for entry in parse_optim(module.optim)],
            drop_host_specific_keys(hparams, math.nan),
            [module.on_nonfinite, self.memory_size, self.memory_fraction, self.batch_size],
        ]
        return short_hash(config.plain(described))

    def digest_with_names(self, module: Module) -> str:
        """Hash the settings as an update without a witness has them, with the names of its functions."""
        scalars = {name: value for name, value in self.fit_keywords.items() if isinstance(value, int | float | str)}
        described = [
            sorted((name, value) for name, value in scalars.items() if name not in (*_OF_THE_MACHINE, "on_change")),
            [settings_of(entry) for entry in parse_optim(module.optim)],
            {name: value for name, value in module.hparams.items() if name != "system.working_dir"},
            [module.on_nonfinite, self.memory_size, self.memory_fraction, self.batch_size],
            [
                getattr(f, "__name__", type(f).__name__)
                for f in (*self.for_training, *self.for_memory, self.train_collate)
            ],
        ]
        return short_hash(config.plain(described))


def short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def parse_settings(owner: type, *, module: Module, fit_options: dict[str, Any], **given: Any) -> Settings:
    engine_of(module)
    for name, value in given.items():
        if name.endswith(("_transform", "_collate_fn", "label_of")) and value is not None and not callable(value):
            raise ValueError(f"{name}: expected a function, got {value!r}.")
    for name, reason in _REFUSED.items():
        if fit_options.get(name):
            raise ValueError(f"{name}: {reason}. Leave it out.")
    for name, (default, reason) in _FOR_RUNS.items():
        if str(fit_options.get(name, default)).strip().lower() != default.lower():
            raise ValueError(f"{name}: a ModelUpdater does not take it, as {reason}. Leave it out.")
    if str(fit_options.get("on_change")).strip().lower() in ("new", "overwrite"):
        raise ValueError("on_change: a committed update is never replaced. Give a new one another task_id.")
    size, fraction = config.whole_number(given["memory_size"], "memory_size", minimum=0), given["memory_fraction"]
    fraction = None if config.is_none(fraction) else config.number(fraction, "memory_fraction", minimum=0)
    if fraction and (fraction >= 1 or not size):
        raise ValueError(f"memory_fraction: must be below 1, and needs a memory_size; got {fraction!r}.")
    policy = config.choice(given["memory"], "memory", POLICIES)
    if given["label_of"] and policy != "class_balanced":
        raise ValueError("label_of: only memory='class_balanced' reads it.")
    train, test, memory = (
        Transforms(given[f"{kind}_transform"], given[f"{kind}_target_transform"])
        for kind in ("train", "test", "memory")
    )
    return Settings(
        input=config.optional_folder(given["input_state_folder"], "input_state_folder"),
        output=config.optional_folder(given["output_state_folder"], "output_state_folder"),
        memory_size=size,
        memory_fraction=fraction,
        policy=policy,
        label_of=given["label_of"],
        max_val_samples=config.whole_number(given["max_val_samples"], "max_val_samples"),
        max_val_tasks=config.whole_number(given["max_val_tasks"], "max_val_tasks"),
        for_training=train,
        for_testing=test,
        for_memory=Transforms(memory.input or train.input, memory.target or train.target),
        train_collate=given["train_collate_fn"],
        test_collate=given["test_collate_fn"] or given["train_collate_fn"],
        batch_size=config.count_or_auto(given["batch_size"], "batch_size"),
        num_workers=config.count_or_auto(given["num_workers"], "num_workers", minimum=0),
        fit_keywords=fit_options,
        fit_options=parse_fit_options(".", fit_options, also_known=inspect.signature(owner).parameters)[0],
    )
