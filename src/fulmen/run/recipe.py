"""A run's recipe: all that decides its weights and that fulmen can see, as plain values."""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn

from fulmen import callbacks
from fulmen._support import config, environment, lightning
from fulmen._support.compare import digest
from fulmen._support.names import uncompiled
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.weights import CALLBACK_OWNED
from fulmen.data.datamodule import DataModule
from fulmen.data.datasets import several
from fulmen.engine.base import WORKING_DIR
from fulmen.module import Module
from fulmen.optim.settings import differences, settings_of
from fulmen.optim.spec import parse_optim
from fulmen.run.options import Options
from fulmen.run.record import Record

_FLAGS = (
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision", "overfit_batches"),
    *("limit_train_batches", "limit_val_batches", "val_check_interval", "check_val_every_n_epoch"),
    "reload_dataloaders_every_n_epochs",
)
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
    hparams = environment.replaced(config.plain(dict(module.hparams)), module._references)
    keywords = {name: _describe(value) for name in module._keywords if (value := vars(module).get(name)) is not None}
    used = list(lightning.callbacks_of(trainer))
    if trainer.state.fn is None:  # A finished run, for which Lightning has not asked the module for its own.
        own = inspect.unwrap(type(module).configure_callbacks)(module)
        used += own if isinstance(own, Sequence) else [own]
    return config.plain(
        {
            "optim": {entry.name: settings_of(entry) for entry in parse_optim(module.optim)},
            "hparams": {name: value for name, value in hparams.items() if name != WORKING_DIR},
            "config": options.config,
            "monitor": options.monitor,
            "data": _data(train, val),
            "Trainer": {name: getattr(trainer, name) for name in _FLAGS},
            "callbacks": sorted(filter(None, map(_settings_of_callback, used))),
            "module": {"micro_batch_size": module.micro_batch_size, "on_nonfinite": module.on_nonfinite, **keywords},
            "networks": _networks(module, used),
            "forward": _source_of(module._forward_function or type(module).forward),
        }
    )


def changes_since(checkpoint: Mapping[str, Any], recipe: Mapping[str, Any], *, with_optim: bool) -> list[str]:
    """Of a folder at format 1, only what it recorded is compared."""
    record = Record.of(checkpoint)
    saved = dict(record.recipes[-1]) if record.recipes else _recorded_at_format_1(checkpoint, record)
    found: list[str] = []
    for section in saved.keys() & recipe.keys() - (set() if with_optim else {"optim"}):
        before, now = saved[section], recipe[section]
        if section in ("Trainer", "data") and not record.recipes:
            before = {name: value for name, value in before.items() if now.get(name, "auto") != "auto"}
            now = {name: now[name] for name in before}
        if section == "optim" and before.keys() == now.keys() == {"default"}:
            before, now = before["default"], now["default"]
        if section != "forward":
            found += differences(before, now, section)
        elif None not in (before, now) and before != now:
            found.append("forward's code has changed")
    return sorted(found)


def _recorded_at_format_1(checkpoint: Mapping[str, Any], record: Record) -> dict[str, Any]:
    optimizers = checkpoint_format.own_part(checkpoint)["training"]["optimizers"]
    hparams = {name: value for name, value in checkpoint.get("hyper_parameters", {}).items() if name != WORKING_DIR}
    saved = {"config": record.config, "Trainer": record.flags, "hparams": hparams, "monitor": record.monitor}
    if all(one["settings"] for one in optimizers):
        saved["optim"] = {one["name"]: one["settings"] for one in optimizers}
    return saved | {
        "data": {"batch_size": size} if (size := checkpoint.get("DataModule", {}).get("batch_size")) else {}
    }


def _describe(value: object) -> object:
    """A text may be a path or a secret, and a tensor may change in training."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    is_numbers = isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value)
    if isinstance(value, str) and "/" not in value:
        return f"a text with hash {digest(value)[:6]}"
    return value if isinstance(value, int | float) or is_numbers else getattr(value, "__name__", type(value).__name__)


def _data(train: object, val: object) -> dict[str, Any]:
    if isinstance(train, DataModule):
        sizes = {
            split: [sized_len(dataset) for dataset in several(given) or [given]]
            for split in ("train", "val")
            if (given := train.datasets[split]) is not None
        }
        settings = {name: getattr(train, name) for name in ("steps_per_epoch", "shuffle", "drop_last", "seed_samples")}
        batch_size = "auto" if "batch_size" in train._automatic else train.batch_size
        return {"samples": sizes, "batch_size": batch_size, "seed": train.seed, **settings}
    if isinstance(train, LightningDataModule):
        numbers = {name: value for name, value in train.hparams.items() if isinstance(value, int | float)}
        return {"type": type(train).__name__, **{n: value for n, value in numbers.items() if "worker" not in n}}
    given = {"train": train, "val": val}
    return {split: list(map(_loader, _flattened(loaders))) for split, loaders in given.items() if loaders is not None}


def _flattened(loaders: Any) -> list[Any]:
    return (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened


def _loader(loader: object) -> dict[str, Any]:
    sampler = getattr(loader, "sampler", None)
    return {
        "samples": sized_len(getattr(loader, "dataset", loader)),
        "sampler": None if sampler is None else type(sampler).__name__,
        **{name: getattr(loader, name, None) for name in ("batch_size", "drop_last")},
    }


def _settings_of_callback(callback: object) -> str | None:
    for kind, names in _STEERING.items():
        if isinstance(callback, kind) and not (isinstance(callback, callbacks.EMA) and callback.average_name):
            values = [getattr(callback, name) for name in names]
            return f"{kind.__name__}({', '.join(map(str, values))})"
    return None


def _networks(module: Module, used: Sequence[object]) -> dict[str, str]:
    """What a run itself does to a network (compiling, sharding, freezing by a callback) must not show."""
    freezers = callbacks.EMA | callbacks.Unfreeze | BaseFinetuning
    sees_frozen = not any(isinstance(callback, freezers) for callback in used)
    described = {}
    for name, network in module.named_children():
        if name not in (*CALLBACK_OWNED, "metrics"):
            parameters = [
                (uncompiled(n), list(p.shape), sees_frozen and p.requires_grad)
                for n, p in network.named_parameters()
                if not nn.parameter.is_lazy(p)
            ]
            layers = [_layer(layer) for layer in network.modules() if not hasattr(layer, "_orig_mod")]
            count = sum(p.numel() for p in network.parameters() if not nn.parameter.is_lazy(p))
            described[name] = f"{count:,} parameters, structure {digest(repr((parameters, layers)))[:6]}"
    return described


def _layer(layer: nn.Module) -> str:
    kind = re.sub(r"SyncBatchNorm|BatchNorm\dd", "BatchNorm", type(layer).__name__.removeprefix("FSDP"))
    # Others' `extra_repr` may show values that training changes.
    return kind + (
        layer.extra_repr()
        if type(layer).extra_repr.__module__.startswith("torch.nn.modules") and "device" not in layer.extra_repr()
        else ""
    )


def _source_of(forward: Any) -> str | None:
    """A hash that its name, comments, docstring and layout do not change. None if there is no source to read."""
    while isinstance(forward, functools.partial):
        forward = forward.func
    function = forward if inspect.isroutine(forward) else getattr(type(forward), "forward", type(forward).__call__)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    if not isinstance(tree, ast.FunctionDef):  # A lambda's line has the code around it too.
        lambdas = [node for node in ast.walk(tree) if isinstance(node, ast.Lambda)]
        return digest(ast.unparse(lambdas[0])) if len(lambdas) == 1 else None
    return digest([ast.unparse(statement) for statement in tree.body[ast.get_docstring(tree) is not None :]])
