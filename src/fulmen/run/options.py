"""This file checks the options of `fit` and `create_trainer`, before anything is written."""

import inspect
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from fulmen._support import config as configs
from fulmen._support import secrets
from fulmen._support.environment import Unresolved, references_in, replaced
from fulmen._support.monitor import parse_mode
from fulmen._support.names import unknown
from fulmen._support.text import without_credentials
from fulmen.engine.optimization.guard import POLICIES
from fulmen.run_folder.storage import Storage

_TRAINER_FLAGS = list(inspect.signature(Trainer.__init__).parameters)[1:]
_SAVE_EVERY = timedelta(minutes=10)
_COUNTS = {  # These flags are whole numbers, each with its minimum.
    **dict.fromkeys(("max_epochs", "max_steps", "num_sanity_val_steps"), -1),
    **dict.fromkeys(("min_epochs", "min_steps", "log_every_n_steps", "reload_dataloaders_every_n_epochs"), 0),
    **dict.fromkeys(("accumulate_grad_batches", "num_nodes", "check_val_every_n_epoch"), 1),
}


class _Default(int):
    """`_Default` marks a default, so that it can be told from the same number given on purpose."""

    def __reduce__(self) -> str:
        return "KEEP_LAST"


KEEP_LAST: int = _Default(2)


@dataclass(frozen=True)
class Options:
    """`Options` holds the parsed options of one call. `fit` explains each."""

    run_dir: Path
    seed: int | None
    monitor: str | None
    mode: str | None
    patience: int | None
    save_every: int | timedelta
    keep_last: int | None
    resume_hparams: str
    sharded_checkpoints: bool
    config: dict[str, Any]
    validate_every: int | None
    on_change: str
    branch_from: Path | None
    save_frozen: bool
    mirror: str | None = field(repr=False)  # It may have credentials.
    micro_batch_size: int | str | None
    on_nonfinite: str | None
    stall_timeout: float | None

    @property
    def checkpoints(self) -> Path:
        return self.run_dir / "checkpoints"


def sibling_of(options: Options, number: int) -> Options:
    """Return the options with runs/a-2 for runs/a, and likewise for the mirror. Number 1 is the folder itself."""
    if number == 1:
        return options
    address, mark, query = (options.mirror or "").partition("?")
    mirror = options.mirror and f"{address.rstrip('/')}-{number}{mark}{query}"
    return replace(options, run_dir=options.run_dir.with_name(f"{options.run_dir.name}-{number}"), mirror=mirror)


def _default_folder() -> Path:
    """Return runs/<the script's name>. A notebook or a prompt has no script."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    path = Path(script) if script and not script.startswith("<") else Path("interactive")
    return Path("runs", path.parent.name if path.stem == "__main__" else path.stem)


def _parse_mirror(given: object, run_dir: Path) -> str | None:
    if configs.is_none(given):
        return None
    if not isinstance(given, str | os.PathLike) or not str(given).strip() or re.match(r"\w[\w+.-]+:/[^/]", str(given)):
        raise ValueError("mirror: expected a folder, or a URL as text, such as 's3://bucket/runs/a'.")
    storage = Storage(str(given).strip())
    root = Path(storage.root).resolve()
    if storage.is_local and (root.is_relative_to(run_dir) or run_dir.is_relative_to(root)):
        raise ValueError(
            f"mirror: {storage} and run_dir are the same folder, or one is inside the other. Keep them apart."
        )
    if storage.is_local and not root.parent.is_dir():
        raise ValueError(f"mirror: the folder above {storage} does not exist. Mount its disk, or create that folder.")
    return storage.root if storage.is_local else str(given).strip()


def parse_options(**given: Any) -> Options:
    """Check the arguments of `fit` or `create_trainer`, which may come from a config file as text."""
    monitor = None if configs.is_none(given["monitor"]) else str(given["monitor"]).strip()
    for name in ("patience", "mode"):
        if monitor is None and not configs.is_none(given[name]):
            raise ValueError(f"{name}: needs a value to watch. Pass one, such as monitor='val_loss'.")
    seed = configs.optional_count(given["seed"], "seed", minimum=0)
    if seed is not None and seed >= 2**32:
        raise ValueError(f"seed: must be below 2**32, got {seed}.")
    is_named = not configs.is_none(given["run_dir"])
    run_dir = configs.folder(given["run_dir"] if is_named else _default_folder(), "run_dir")
    mirror = _parse_mirror(given["mirror"], run_dir)
    on_change = "error" if is_named else "new"
    if not configs.is_none(given["on_change"]):
        on_change = configs.choice(given["on_change"], "on_change", ("error", "new", "overwrite", "warn"))
    parent = configs.optional_folder(given["branch_from"], "branch_from")
    if parent and parent.is_relative_to(run_dir) and on_change != "new":
        raise ValueError("branch_from: it is this run_dir's own run. Give the branch another, or pass on_change='new'.")
    save_every, keep_last = given["save_every"], given["keep_last"]
    if not isinstance(save_every, timedelta):
        save_every = configs.optional_count(save_every, "save_every") or _SAVE_EVERY
    if keep_last is not KEEP_LAST:
        keep_last = configs.optional_count(keep_last, "keep_last")
    size, policy = given["micro_batch_size"], given["on_nonfinite"]
    return Options(
        run_dir=run_dir,
        seed=seed,
        monitor=monitor,
        mode=parse_mode(given["mode"], "mode"),
        patience=configs.optional_count(given["patience"], "patience", minimum=0),
        save_every=save_every,
        keep_last=keep_last,
        resume_hparams=configs.choice(given["resume_hparams"], "resume_hparams", ("checkpoint", "config")),
        sharded_checkpoints=configs.flag(given["sharded_checkpoints"], "sharded_checkpoints"),
        config=_parse_config(given["config"], mirror),
        validate_every=_parse_validate_every(given["validate_every"], given["trainer_flags"]),
        on_change=on_change,
        branch_from=parent,
        save_frozen=configs.flag(given["save_frozen"], "save_frozen"),
        mirror=mirror,
        micro_batch_size=None if configs.is_none(size) else configs.count_or_auto(size, "micro_batch_size"),
        on_nonfinite=None if configs.is_none(policy) else configs.choice(policy, "on_nonfinite", POLICIES),
        stall_timeout=_parse_stall_timeout(given["stall_timeout"]),
    )


def _parse_stall_timeout(given: Any) -> float | None:
    if configs.is_none(given):
        return None
    if str(given).strip().lower() in ("inf", ".inf"):
        return math.inf
    seconds = configs.number(given.total_seconds() if isinstance(given, timedelta) else given, "stall_timeout")
    if seconds <= 0 or isinstance(given, bool):
        raise ValueError(f"stall_timeout: expected seconds above 0, got {given!r}. For no report, pass float('inf').")
    return seconds


def _parse_config(given: object, mirror: str | None) -> dict[str, Any]:
    """Return the user's config as plain values, without values from the environment or the mirror's credentials."""
    config = configs.plain({} if given is None else given)
    if not isinstance(config, dict):
        raise ValueError(f"config: expected a mapping, got {type(given).__name__}.")
    hidden: dict[str, str] = {text: Unresolved(reference) for text, reference in references_in(given).items()}
    if mirror:
        hidden.setdefault(mirror, without_credentials(mirror))
    return secrets.as_references(replaced(config, hidden))


def _parse_validate_every(given: object, flags: Mapping[str, object]) -> int | None:
    steps = configs.optional_count(given, "validate_every")
    for name in ("val_check_interval", "check_val_every_n_epoch"):
        if steps and not configs.is_none(flags.get(name)):
            raise ValueError(f"validate_every: {name} also says when to validate. Leave one of them out.")
    return steps


def parse_trainer_flags(flags: Mapping[str, Any], also_known: Iterable[str] = ()) -> dict[str, Any]:
    """Return a checked copy of the flags. Numbers and switches that a config file gave as text are converted."""
    parsed = {}
    for name, value in flags.items():
        if name in ("train_dataloaders", "val_dataloaders", "datamodule", "ckpt_path"):
            raise ValueError(
                f"{name}: write fit(module, train, val, run_dir=...). A checkpoint of Lightning's goes in branch_from."
            )
        if name not in _TRAINER_FLAGS:
            raise unknown(name, "option", name, [*also_known, *inspect.get_annotations(Options), *_TRAINER_FLAGS])
        value = configs.unwrap(value)
        if isinstance(value, str) and name not in ("precision", "devices", "default_root_dir"):
            number = configs.read_number(value)
            words = {"true": True, "false": False, "none": None, "null": None}
            value = words.get(value.strip().lower(), value.strip()) if number is None else number
        if name == "max_time" and isinstance(value, int | float):
            seconds = configs.number(value, name, minimum=0)
            value = timedelta(seconds=seconds) if seconds < timedelta.max.total_seconds() else None  # None: no limit.
        elif name in _COUNTS and value is not None:
            value = configs.whole_number(value, name, minimum=_COUNTS[name])
        if value is not None or name not in _COUNTS or name == "check_val_every_n_epoch":  # None: Lightning's default.
            parsed[name] = value
    if parsed.get("enable_checkpointing") is False or parsed.get("barebones"):
        raise ValueError("enable_checkpointing: a run lives by its checkpoints. Without them, use lightning.Trainer.")
    return parsed
