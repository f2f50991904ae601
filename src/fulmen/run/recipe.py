"""This file builds a call's recipe: all that decides its weights and that fulmen can see, as plain values."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import BackboneFinetuning, GradientAccumulationScheduler, StochasticWeightAveraging
from lightning.pytorch.utilities import CombinedLoader

from fulmen import callbacks
from fulmen._support import config, environment, lightning, rng, secrets
from fulmen._support.compare import digest
from fulmen._support.host_keys import drop_host_specific_keys, is_path
from fulmen.data import hugging_face
from fulmen.data.datamodule import DataModule
from fulmen.data.datasets import datasets_in, is_array
from fulmen.data.mixture import Mixture
from fulmen.data.rollouts import Rollouts
from fulmen.data.shards import Shards
from fulmen.engine.attributes import references_of
from fulmen.engine.base import WORKING_DIR
from fulmen.module import Module
from fulmen.optim.settings import settings_of
from fulmen.optim.spec import parse_optim
from fulmen.run.description import describe
from fulmen.run.options import Options
from fulmen.run_folder.status import written_status
from fulmen.run_folder.storage import Storage

_FLAGS = (
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision", "overfit_batches"),
    *("limit_train_batches", "limit_val_batches", "val_check_interval", "check_val_every_n_epoch"),
    "reload_dataloaders_every_n_epochs",
)
_OF_DATA = ("steps_per_epoch", "shuffle", "drop_last", "seed_samples", "global_batch_size")
_STEERING = {  # Our callbacks that change the weights, and the attributes that hold their settings.
    callbacks.EMA: ("source", "target", "_decay"),
    callbacks.Unfreeze: ("_patterns", "epoch", "step"),
    callbacks.WeightDecaySchedule: ("_ramp", "optimizer"),
    callbacks.SkipSpikes: ("window", "sigma"),
    callbacks.Rollback: ("every", "keep"),
    callbacks.RestoreBest: ("monitor", "mode"),
    callbacks.Listeners: ("state_key",),
}
_LIGHTNINGS_STEERING = {
    GradientAccumulationScheduler: ("scheduling",),
    StochasticWeightAveraging: (),
    BackboneFinetuning: ("unfreeze_backbone_at_epoch", "backbone_initial_ratio_lr"),
}


class Recipe(NamedTuple):
    """`Recipe` describes what a call would train. `changes.py` compares it with a folder's run."""

    settings: dict[str, Any]  # By section, such as "optim" and "data". These are what is compared.
    paths: dict[str, str]  # Those in config and hparams. They may differ from one machine to the next.


def recipe_of(module: LightningModule, trainer: Trainer, train: object, val: object, options: Options) -> Recipe:
    """Describe a call. This must come before the run changes the module, the data or the callbacks."""
    hparams = _hparams_of(module)
    hparams.pop(WORKING_DIR, None)
    max_epochs = trainer.max_epochs if trainer.max_steps == -1 else None
    entries = parse_optim(module.optim) if isinstance(module, Module) else []
    train, val = (None if isinstance(given, LightningModule) else given for given in (train, val))
    settings = {
        "optim": {entry.name: settings_of(entry) for entry in entries},
        "hparams": drop_host_specific_keys(hparams, max_epochs),
        "config": drop_host_specific_keys(secrets.left_out(config.plain(options.config)), max_epochs),
        "monitor": options.monitor,
        "validate_every": options.validate_every,
        "data": _data(train, val),
        "Trainer": {name: getattr(trainer, name, None) for name in _FLAGS},
        "callbacks": _described(_callbacks_of(module, trainer), _STEERING),
        "Lightning's callbacks": _described(lightning.callbacks_of(trainer), _LIGHTNINGS_STEERING),
        **describe(module),
    }
    settings["scale"] = _scale(settings["data"], trainer)
    given = {name: getattr(options, name) for name in ("micro_batch_size", "on_nonfinite")}
    settings["module"] = settings["module"] | {name: value for name, value in given.items() if value is not None}
    if options.branch_from and options.branch_from.exists():
        settings["branch_from"] = _parent_name(options.branch_from)
    return Recipe(config.plain(settings), _paths_in({"config": config.plain(options.config), "hparams": hparams}))


def _scale(data: dict[str, Any], trainer: Trainer) -> dict[str, int | None]:
    """Count the ranks and the samples of an update. On other ranks, a run may share those samples out otherwise."""
    size = data["train"][0]["batch_size"] if data.get("train") else data.get("batch_size")
    if not isinstance(size, int) or data.get("global_batch_size"):
        return {"ranks": trainer.world_size, "samples": None}
    return {"ranks": trainer.world_size, "samples": size * trainer.world_size * trainer.accumulate_grad_batches}


def _callbacks_of(module: LightningModule, trainer: Trainer) -> list[object]:
    used: list[object] = list(lightning.callbacks_of(trainer))
    if isinstance(module, Module) and trainer.state.status != "running":  # Lightning has yet to ask for its own.
        own = inspect.unwrap(type(module).configure_callbacks)(module)
        used += own if isinstance(own, Sequence) else [own]
    return used


def _hparams_of(module: LightningModule) -> dict[str, Any]:
    return secrets.left_out(environment.replaced(config.plain(dict(module.hparams)), references_of(module)))


def _parent_name(path: Path) -> str:
    """Name the run that a branch starts from: by its id if it has one, since its folder may move."""
    is_checkpoint = path.parent.name == "checkpoints"
    status = written_status(Storage(path.parent.parent if is_checkpoint else path))
    if not (status and status.id):
        return str(path)
    return f"run {status.id[:8]}, {path.name}" if is_checkpoint else f"run {status.id[:8]}"


def _paths_in(settings: dict[str, Any]) -> dict[str, str]:
    """Return the paths among nested settings by their dotted names, except for the run's own."""
    return {
        name.replace("/", "."): value
        for name, value in lightning.as_logged(settings).items()
        if is_path(value) and not name.endswith(("/run_dir", "/mirror"))
    }


def _data(train: object, val: object) -> dict[str, Any]:
    """Describe the data by its sizes and settings, without reading a sample."""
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
            **settings,
            **{name: _sampler(getattr(train, name)) for name in ("sampler", "batch_sampler")},
            "sources": _sources(train.datasets["train"]),
        }
    if isinstance(train, LightningDataModule):
        numbers = {name: value for name, value in train.hparams.items() if isinstance(value, int | float)}
        return drop_host_specific_keys(
            {"type": type(train).__name__, "batch_size": vars(train).get("batch_size"), **numbers}
        )
    given = {"train": train, "val": val}
    return {split: list(map(_loader, _flattened(loaders))) for split, loaders in given.items() if loaders is not None}


def _sampler(sampler: object) -> str | None:
    """Describe a sampler by its class and its public numbers and arrays."""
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
    if isinstance(dataset, Rollouts):
        return dataset.describe()
    if hugging_face.is_stream(dataset):
        return f"a stream of files with hash {digest([Path(name).name for name in hugging_face.files_of(dataset)])[:8]}"
    return f"{dataset.identity}, buffer {dataset.shuffle_buffer}" if isinstance(dataset, Shards) else None


def _flattened(loaders: object) -> list[object]:
    return (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened


def _loader(loader: object) -> dict[str, Any]:
    sampler, batcher = getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)
    batcher = loader if batcher is None else batcher
    return {
        "samples": sized_len(getattr(loader, "dataset", loader)),
        "sampler": None if sampler is None else type(sampler).__name__,
        **{name: getattr(batcher, name, None) for name in ("batch_size", "drop_last")},
    }


def _described(used: Sequence[object], steering: Mapping[Any, tuple[str, ...]]) -> list[str]:
    """Describe the callbacks that are of these kinds, each by the attributes that hold its settings."""
    found = set()
    for callback, (kind, names) in itertools.product(used, steering.items()):
        if isinstance(callback, kind) and not (isinstance(callback, callbacks.EMA) and callback.average_name):
            found.add(f"{kind.__name__}({', '.join(str(getattr(callback, name)) for name in names)})")
    return sorted(found)
