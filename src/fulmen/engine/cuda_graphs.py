"""This file refuses CUDA graphs where an update has several forwards, since each overwrites the last one's results."""

from typing import Any

import torch
from lightning.pytorch import LightningModule


def refuse_split(module: LightningModule) -> None:
    """Call this for a module on a CUDA device whose updates have several forwards on one rank."""
    if any(settings.get("triton.cudagraphs") for settings in _compiler_settings(module)):
        raise ValueError(
            "The model is compiled with CUDA graphs, as under mode='reduce-overhead' or 'max-autotune'. A graph's "
            "outputs and gradients are overwritten by its next call, and an update here has several: accumulated "
            "batches or micro-batches. Compile with the default mode, or with 'max-autotune-no-cudagraphs'."
        )


def _compiler_settings(module: LightningModule) -> list[dict[str, Any]]:
    """Return the compiler's settings for each part of the module that is compiled."""
    found = []
    for layer in module.modules():
        for holder in (layer, vars(layer).get("_compiled_call_impl"), vars(layer).get("forward")):
            if read := getattr(holder, "__dict__", {}).get("get_compiler_config"):
                found.append(read() or {})
    if (options := vars(module).get("_compile_options")) is not None:  # From `fulmen.Module.compile`.
        probe: Any = torch.compile(lambda: None, **options)
        found.append(probe.get_compiler_config() or {})
    return found
