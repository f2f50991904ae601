"""This file describes a module for the recipe: the settings that it was given, and the shapes of its networks."""

import weakref
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from fulmen._support import config, secrets
from fulmen._support.compare import digest
from fulmen._support.host_keys import drop_host_specific_keys
from fulmen._support.names import uncompiled
from fulmen._support.text import without_credentials
from fulmen.checkpoint.weights import CALLBACK_OWNED
from fulmen.engine.attributes import keywords_of
from fulmen.module import Module

_OF_A_LORA = {"r": "lora_r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout", "use_dora": "lora_dora"}
_OF_A_LORA |= {"use_rslora": "lora_rslora", "target_modules": "lora_targets"}
# For a module that a run has changed (unfrozen, counted in): how it was left, and how it came.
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
    given = {name: vars(module).get(name) for name in keywords_of(module)}
    given = drop_host_specific_keys(
        {name: one for name, one in given.items() if isinstance(one, str) or _is_numbers(one)}
    )
    settings = {
        name: f"a text with hash {digest(value)[:6]}" if isinstance(value, str) else value
        for name, value in secrets.left_out(given).items()
    }
    settings |= {"micro_batch_size": None, "on_nonfinite": "skip"}
    if isinstance(module, Module):
        settings |= {"micro_batch_size": module.micro_batch_size, "on_nonfinite": module.on_nonfinite}
    shapes = {
        name: [(uncompiled(key), list(one.shape), one.requires_grad) for key, one in _sized_parameters(child)]
        for name, child in module.named_children()
        if name not in CALLBACK_OWNED
    }
    sizes = {name: sum(one.numel() for _, one in _sized_parameters(getattr(module, name))) for name in shapes}
    return config.plain(
        {
            "module": settings,
            "networks": {name: f"{size:,} parameters" for name, size in sizes.items() if size},
            "shapes": {name: digest(found)[:6] for name, found in shapes.items() if found},
        }
    )


def pretrained_models(module: LightningModule) -> dict[str, Any]:
    """Describe each transformers model by its name and any LoRA's settings, for `fulmen ls`. They are not compared."""
    found: dict[str, dict[str, Any]] = {}
    for prefix, layer in module.named_modules():
        own = found.setdefault(uncompiled(prefix).partition(".")[0], {})
        if name := vars(layer).get("name_or_path"):
            own.setdefault("model", without_credentials(str(name)))
        adapters = vars(layer).get("peft_config")
        if not isinstance(adapters, Mapping):
            continue
        for settings in adapters.values():
            for key, shown in _OF_A_LORA.items():
                value = getattr(settings, key, None)
                if value is not None:
                    own.setdefault(shown, ",".join(sorted(value)) if isinstance(value, set | list) else value)
    return {name: own for name, own in found.items() if own}


def _sized_parameters(network: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return [(name, one) for name, one in network.named_parameters() if not nn.parameter.is_lazy(one)]


def _is_numbers(value: object) -> bool:
    members = list(value.values()) if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else None
    return isinstance(value, int | float) or (
        members is not None and 0 < len(members) < 100 and all(map(_is_numbers, members))
    )
