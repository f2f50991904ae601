"""A run's recipe: all that decides its weights and that fulmen can see, as plain values."""

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from fulmen import callbacks
from fulmen._support import config, environment, lightning, rng
from fulmen._support.compare import digest
from fulmen.checkpoint import format as checkpoint_format
from fulmen.data import hugging_face
from fulmen.data.datamodule import DataModule
from fulmen.data.datasets import datasets_in, is_array
from fulmen.data.mixture import Mixture
from fulmen.data.shards import Shards
from fulmen.engine.base import WORKING_DIR
from fulmen.module import Module
from fulmen.optim.settings import differences, settings_of
from fulmen.optim.spec import parse_optim
from fulmen.run.description import describe, name_of
from fulmen.run.options import Options
from fulmen.run_folder.record import Record
from fulmen.run_folder.status import written_status
from fulmen.run_folder.storage import Storage

_FLAGS = (
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision", "overfit_batches"),
    *("limit_train_batches", "limit_val_batches", "val_check_interval", "check_val_every_n_epoch"),
    "reload_dataloaders_every_n_epochs",
)
_NO_PART = re.compile(r"(\w+_)?workers|max_(epochs|steps|time)|run_dir|mirror|(local_|global_|node_)rank")
_LEFT_OUT_ONCE = re.compile(r"[._]epochs was (None |.* now None$)")
_OF_DATA = ("steps_per_epoch", "shuffle", "drop_last", "seed_samples", "global_batch_size")
_CODE = ("forward", "configure_optimizers")
_STEERING = {  # Our callbacks that change the weights, and the attributes that hold their settings.
    callbacks.EMA: ("source", "target", "_decay"),
    callbacks.Unfreeze: ("_patterns", "epoch", "step"),
    callbacks.WeightDecaySchedule: ("_ramp", "optimizer"),
    callbacks.SkipSpikes: ("window", "sigma"),
    callbacks.RestoreBest: ("monitor", "mode"),
    callbacks.Listeners: ("state_key",),
}


def recipe_of(module: Module, trainer: Trainer, train: object, val: object, options: Options) -> dict[str, Any]:
    """Taken before the run changes any of it."""
    hparams = _hparams_of(module)
    used, epochs = list(lightning.callbacks_of(trainer)), trainer.max_epochs if trainer.max_steps == -1 else None
    if trainer.state.fn is None:  # A finished run, for which Lightning has not asked the module for its own.
        own = inspect.unwrap(type(module).configure_callbacks)(module)
        used += own if isinstance(own, Sequence) else [own]
    return config.plain(
        {
            "optim": {entry.name: settings_of(entry) for entry in parse_optim(module.optim)},
            "hparams": _without_the_machines(
                {name: value for name, value in hparams.items() if name != WORKING_DIR}, epochs
            ),
            "config": _without_the_machines(config.plain(options.config), epochs),
            "monitor": options.monitor,
            "validate_every": options.validate_every,
            **({"branch_from": _parent_name(parent)} if (parent := options.branch_from) and parent.exists() else {}),
            "data": _data(train, None if isinstance(val, LightningModule) else val),
            "Trainer": {name: getattr(trainer, name, None) for name in _FLAGS},
            "callbacks": sorted(filter(None, map(_settings_of_callback, used))),
            **describe(module),
        }
    )


def _hparams_of(module: Module) -> dict[str, Any]:
    return environment.replaced(config.plain(dict(module.hparams)), module._references)


def _parent_name(path: Path) -> str:
    """By its id where it has one, as it may move."""
    is_checkpoint = path.parent.name == "checkpoints"
    status = written_status(Storage(path.parent.parent if is_checkpoint else path))
    return f"run {status.id[:8]}{f', {path.name}' * is_checkpoint}" if status and status.id else str(path)


def paths_of(module: Module, options: Options) -> dict[str, str]:
    """Those in config and hparams, which the recipe leaves out."""
    hparams = _hparams_of(module)
    found = lightning.as_logged({"config": config.plain(options.config), "hparams": hparams}).items()
    is_ours = re.compile(rf".*/({WORKING_DIR}|run_dir|mirror)").fullmatch
    return {name.replace("/", "."): value for name, value in found if _is_path(value) and not is_ours(name)}


def _is_path(value: object) -> bool:
    return isinstance(value, str) and value.startswith(("/", "./", "../", "~"))


def _without_the_machines(settings: Any, epochs: float | None = None) -> Any:
    """Paths, workers and limits, which people keep in their configs too."""
    if not isinstance(settings, dict):
        return settings
    return {
        name: _without_the_machines(value, epochs)
        for name, value in settings.items()
        if not (_NO_PART.fullmatch(str(name)) or _is_path(value))
        if not (name in ("epochs", "num_epochs") and epochs in (None, value))  # Another count may be a warm-up's.
    }


def changes_since(checkpoint: Mapping[str, Any], recipe: Mapping[str, Any], *, with_optim: bool) -> list[str]:
    """Of a folder at format 1, only what it recorded is compared."""
    record = Record.of(checkpoint)
    saved = dict(record.recipes[-1]) if record.recipes else _recorded_at_format_1(checkpoint, record)
    return changes_between(saved, recipe, with_optim=with_optim, is_partial=not record.recipes)


def changes_of_call(
    checkpoint: Mapping[str, Any],
    recipe: Mapping[str, Any],
    options: Options,
    limits: Mapping[str, float],
    *,
    with_optim: bool,
) -> list[str]:
    """The same, with the options that belong to the recipe."""
    record = Record.of(checkpoint)
    done = {"max_epochs": record.epochs_completed, "max_steps": record.steps_completed}
    return changes_since(checkpoint, recipe, with_optim=with_optim) + changes_of_options(
        vars(record), done, options, limits
    )


def changes_of_options(
    saved: Mapping[str, Any], done: Mapping[str, int], options: Options, limits: Mapping[str, float]
) -> list[str]:
    """A seed or a mode that is given, and a limit below what the run has done."""
    given = {
        name: value for name in ("seed", "mode") if name in saved and (value := getattr(options, name)) is not None
    }
    changes = [change for name, value in given.items() for change in differences(saved[name], value, name)]
    return changes + [
        f"{n} is {limits[n]}, and the run has done {count}" for n, count in done.items() if limits[n] < count
    ]


def changes_between(
    saved: Mapping[str, Any], recipe: Mapping[str, Any], *, with_optim: bool, is_partial: bool = False
) -> list[str]:
    found = ["branch_from is given, and that run is no branch"] * ("branch_from" in recipe.keys() - saved.keys())
    for section in saved.keys() & recipe.keys() - (set() if with_optim else {"optim"}):
        before, now = saved[section], recipe[section]
        if section in ("Trainer", "data") and is_partial:
            before = {name: value for name, value in before.items() if now.get(name, "auto") != "auto"}
            now = {name: now[name] for name in before}
        if section == "optim" and before.keys() == now.keys() == {"default"}:
            before, now = before["default"], now["default"]
        if section not in _CODE:
            found += differences(before, now, section)
        elif None not in (before, now) and before != now:
            found.append(f"{section}'s code has changed")
    return sorted(change for change in found if not _LEFT_OUT_ONCE.search(change))


def _recorded_at_format_1(checkpoint: Mapping[str, Any], record: Record) -> dict[str, Any]:
    optimizers = checkpoint_format.own_part(checkpoint)["training"]["optimizers"]
    hparams = {name: value for name, value in checkpoint.get("hyper_parameters", {}).items() if name != WORKING_DIR}
    saved = {"config": record.config, "Trainer": record.flags, "hparams": hparams, "monitor": record.monitor}
    epochs = record.limits.get("max_epochs") if math.isinf(record.limits.get("max_steps", 0)) else None
    if all(one["settings"] for one in optimizers):
        saved["optim"] = {one["name"]: one["settings"] for one in optimizers}
    saved |= {name: _without_the_machines(saved[name], epochs) for name in ("config", "hparams")}
    return saved | {
        "data": {"batch_size": size} if (size := checkpoint.get("DataModule", {}).get("batch_size")) else {}
    }


def _data(train: object, val: object) -> dict[str, Any]:
    if isinstance(train, DataModule):
        sizes = {
            split: list(map(sized_len, datasets_in(given, split).values()))
            for split in ("train", "val")
            if (given := train.datasets[split]) is not None
        }
        settings = {name: getattr(train, name) for name in _OF_DATA}
        batch_size = "auto" if "batch_size" in train._automatic else train.batch_size
        return {
            "samples": sizes,
            "batch_size": batch_size,
            "seed": train.seed,
            "collate_fn": name_of(train.collate_fn),
            **settings,
            **{name: _sampler(getattr(train, name)) for name in ("sampler", "batch_sampler")},
            "sources": _sources(train.datasets["train"]),
        }
    if isinstance(train, LightningDataModule):
        numbers = {name: value for name, value in train.hparams.items() if isinstance(value, int | float)}
        return _without_the_machines(
            {"type": type(train).__name__, "batch_size": vars(train).get("batch_size"), **numbers}
        )
    given = {"train": train, "val": val}
    return {split: list(map(_loader, _flattened(loaders))) for split, loaders in given.items() if loaders is not None}


def _sampler(sampler: object) -> str | None:
    parts = rng.samplers_of(SimpleNamespace(sampler=sampler))
    values = [getattr(part, "__dict__", {}).items() for part in parts]
    settings = [
        f"{name}={digest(value)[:6] if is_array(value) else value}"
        for pairs in values
        for name, value in pairs
        if (isinstance(value, int | float) or is_array(value)) and name[0] != "_" and "epoch" not in name
    ]
    return None if sampler is None else f"{type(sampler).__name__}({', '.join(settings)})"


def _sources(dataset: object) -> object:
    if isinstance(dataset, Mixture):
        sources = dataset.sources.items()
        return {name: [dataset.weights[name], _sources(one) or sized_len(one)] for name, one in sources}
    if hugging_face.is_stream(dataset):
        return f"a stream of files with hash {digest([Path(name).name for name in hugging_face.files_of(dataset)])[:8]}"
    return f"{dataset.identity}, buffer {dataset.shuffle_buffer}" if isinstance(dataset, Shards) else None


def _flattened(loaders: Any) -> list[Any]:
    return (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened


def _loader(loader: object) -> dict[str, Any]:
    sampler, batcher = getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)
    batcher = loader if batcher is None else batcher
    return {
        "samples": sized_len(getattr(loader, "dataset", loader)),
        "sampler": None if sampler is None else type(sampler).__name__,
        "collate_fn": name_of(getattr(loader, "collate_fn", None)),
        **{name: getattr(batcher, name, None) for name in ("batch_size", "drop_last")},
    }


def _settings_of_callback(callback: object) -> str | None:
    for kind, names in _STEERING.items():
        if isinstance(callback, kind) and not (isinstance(callback, callbacks.EMA) and callback.average_name):
            values = [getattr(callback, name) for name in names]
            return f"{kind.__name__}({', '.join(map(str, values))})"
    return None
