"""Describes a module for the recipe: its settings, its networks and its code."""

import ast
import functools
import inspect
import re
import textwrap
import weakref
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fulmen._support import config
from fulmen._support.compare import digest
from fulmen._support.names import uncompiled
from fulmen.checkpoint.weights import CALLBACK_OWNED
from fulmen.engine.attributes import keywords_of, own_attributes
from fulmen.module import Module

# For a module that a run has changed (sharded, unfrozen, counted in): how it was left, and how it came.
_after_runs: weakref.WeakKeyDictionary[LightningModule, tuple[dict[str, Any], dict[str, Any]]] = (
    weakref.WeakKeyDictionary()
)


def describe(module: LightningModule) -> dict[str, Any]:
    """Describe a module without what a run has changed in it, so that the same call again has the same recipe."""
    now = _describe(module)
    left, came = _after_runs.get(module, ({}, {}))
    return {key: came[key] if repr(value) == repr(left.get(key, ...)) else value for key, value in now.items()}


def note_end_of_run(module: LightningModule, recipe: dict[str, Any]) -> None:
    """Remember how a run has left the module, and the recipe with which the module came."""
    _after_runs[module] = (_describe(module), recipe)


def _describe(module: LightningModule) -> dict[str, Any]:
    settings = {
        name: _setting(value)
        for name, value in own_attributes(module).items()
        if name in keywords_of(module) or _is_numbers(value)
    }
    if isinstance(module, Module):
        settings |= {"micro_batch_size": module.micro_batch_size, "on_nonfinite": module.on_nonfinite}
        forward = module._forward_function or type(module).forward
    else:
        settings |= {"micro_batch_size": None, "on_nonfinite": "skip"}
        forward = {"training_step": type(module).training_step, "forward": type(module).forward}
    own_optimizers = inspect.unwrap(type(module).configure_optimizers)
    children = {name: child for name, child in module.named_children() if name not in (*CALLBACK_OWNED, "metrics")}
    return config.plain(
        {
            "module": settings,
            "networks": {name: _network(child) for name, child in children.items()},
            "forward": _code(forward),
            "configure_optimizers": None if own_optimizers.__module__ == Module.__module__ else _code(own_optimizers),
        }
    )


def name_of(function: object) -> str | None:
    inner = getattr(function, "func", function)
    return None if inner is None else getattr(inner, "__name__", type(inner).__name__)


def _is_numbers(value: object) -> bool:
    members = list(value.values()) if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else None
    return isinstance(value, int | float) or (
        members is not None and 0 < len(members) < 100 and all(map(_is_numbers, members))
    )


def _setting(value: object) -> object:
    """Return what stands for a setting. A text may be a path or a secret, and a tensor may be an initial weight."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, str) and "/" not in value:
        return f"a text with hash {digest(value)[:6]}"
    return value if _is_numbers(value) else name_of(value)


def _network(network: nn.Module) -> str:
    named = [(name, parameter) for name, parameter in network.named_parameters() if not nn.parameter.is_lazy(parameter)]
    shapes = [(uncompiled(name), list(parameter.shape), parameter.requires_grad) for name, parameter in named]
    layers = [_layer(layer) for layer in network.modules() if not hasattr(layer, "_orig_mod")]
    return f"{sum(p.numel() for _, p in named):,} parameters, structure {digest(repr((shapes, layers)))[:6]}"


def _layer(layer: nn.Module) -> tuple[object, ...]:
    kind = re.sub(r"SyncBatchNorm|BatchNorm\dd", "BatchNorm", type(layer).__name__.removeprefix("FSDP"))
    settings = {
        name: value for name, value in vars(layer).items() if name in ("reduction", "mode") or _is_numbers(value)
    }
    if hasattr(layer, "save_pretrained"):  # A transformers model reads much from its config.
        settings |= {
            name: value for name, value in vars(layer.config).items() if _is_numbers(value) or name.startswith("rope")
        }
    return kind, sorted(
        (name, repr(value)) for name, value in settings.items() if name[0] != "_" and name != "training"
    )


def _code(function: Any) -> str | None:
    """Hash a function so that its name, comments and layout do not count. Return None if it has no source."""
    if isinstance(function, dict):
        phases = {name: _code(phase) for name, phase in function.items()}
        return None if None in phases.values() else digest(list(phases.items()))
    bound: list[object] = []
    while isinstance(function, functools.partial):
        function, bound = function.func, [*bound, *function.args, *function.keywords.values()]
    if not inspect.isroutine(function):
        function = getattr(type(function), "forward", type(function).__call__)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    bound += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    lambdas = [node for node in ast.walk(tree) if isinstance(node, ast.Lambda)]  # Its line has other code too.
    if not isinstance(tree, ast.FunctionDef) and len(lambdas) != 1:
        return None
    body = tree.body[ast.get_docstring(tree) is not None :] if isinstance(tree, ast.FunctionDef) else lambdas
    return digest([*map(ast.unparse, body), *(repr(_setting(value)) for value in bound)])
