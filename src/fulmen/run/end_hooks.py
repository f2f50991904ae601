"""`on_train_end` comes after the last checkpoint, and may set the weights, as `StochasticWeightAveraging` does.

Those are then the run's final weights, and only its export has them.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fulmen._support import lightning
from fulmen._support.compare import is_same
from fulmen._support.ranks import Ranks
from fulmen._support.sharding import is_sharded, local_part
from fulmen.checkpoint import export, reading
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.names import WEIGHTS
from fulmen.checkpoint.stored import loaded
from fulmen.checkpoint.weights import copied_weights, is_callback_owned, without_compile_wrappers
from fulmen.run.parts import RunParts
from fulmen.run_folder.final import read_export
from fulmen.run_folder.status import written_status
from fulmen.run_folder.storage import Storage


def are_owed(parts: RunParts, module: LightningModule) -> bool:
    """Say whether a finished run must call its end hooks again, because what they did has not reached the export."""
    return _has_any(parts, module) and _export_metadata(parts) is None


def weights_left(parts: RunParts, module: LightningModule, *, is_repeated: bool) -> Mapping[str, Any] | None:
    """Return the weights that the end hooks have set, or None if they have set none. All ranks must call this."""
    folder = parts.folder
    if is_repeated:
        return (
            read_export(folder.path / WEIGHTS).weights if export.BY_HOOKS in (_export_metadata(parts) or {}) else None
        )
    if not _has_any(parts, module):
        return None
    last = reading.read_lazily(folder.options.checkpoints / folder.record.kept[-1])
    if "restore_best" in checkpoint_format.own_part(last):  # That callback's choice is in the checkpoint.
        return None
    live, saved = without_compile_wrappers(module.state_dict()), last["state_dict"]
    has_changed = any(
        not is_same(local_part(tensor), local_part(loaded(saved[name], tensor)))
        for name, tensor in live.items()
        if isinstance(tensor, Tensor) and name in saved and not is_callback_owned(name)
        if is_sharded(tensor) or parts.trainer.is_global_zero  # The checkpoint has rank 0's buffers.
    )
    ranks = Ranks.joined() if parts.trainer.world_size > 1 else Ranks(1)
    return copied_weights(module) if any(ranks.exchange(has_changed)) else None


def _has_any(parts: RunParts, module: LightningModule) -> bool:
    """Say whether the module, or a callback that could set weights, has an `on_train_end`."""
    for name in ("on_train_end", "configure_callbacks"):
        if inspect.unwrap(getattr(type(module), name)) is not getattr(LightningModule, name):
            return True
    for callback in lightning.callbacks_of(parts.trainer):
        method: Any = callback.on_train_end
        hook = getattr(method, "__func__", method)
        is_ours = getattr(hook, "__module__", "").startswith("fulmen.")
        if not (hook is Callback.on_train_end or is_ours or isinstance(callback, Checkpoint | ProgressBar)):
            return True
    return False


def _export_metadata(parts: RunParts) -> dict[str, str] | None:
    """Return None unless the export is whole, and was written after the run's latest training."""
    status = written_status(Storage(parts.folder.path))
    if status is not None and status.final is None:
        return None
    try:
        with safe_open(parts.folder.path / WEIGHTS, "pt") as file:
            return file.metadata() or {}
    except (FileNotFoundError, SafetensorError):
        return None
