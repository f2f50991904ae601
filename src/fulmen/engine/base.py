"""What the engine knows of a Module: its settings, and its place for what callbacks own."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torchmetrics import Metric

from fulmen._support import lightning, rng
from fulmen._support.batch import fields_of
from fulmen._support.metrics import Metrics
from fulmen.checkpoint.owned import CallbackModules
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.data.passes import Passes
from fulmen.engine.forward.delivery import Delivery

Parallelize = Callable[[Any, DeviceMesh], object]
WORKING_DIR = "system.working_dir"
_NOT_THE_USERS = {
    *vars(LightningModule()),
    *("optim", "micro_batch_size", "on_nonfinite", "moves_batches_plainly", "task_id", "validated_task_id"),
}


class ModuleBase(lightning.QuickTransfer):
    """The part of `fulmen.Module` that the engine reads, so that the engine need not import the Module."""

    optim: Any
    metrics: Metrics
    micro_batch_size: int | str | None
    on_nonfinite: str
    callbacks_modules: CallbackModules
    callbacks_metrics: nn.ModuleDict
    _parallelize: Parallelize | None
    _forward_function: Any
    _check_settings: Callable[[], None]
    _keywords: tuple[str, ...] = ()  # The names of the attributes that it was built with.
    _references: Mapping[str, str] = {}  # For hparams from the environment: what is stored in their place.
    _has_own_weights = False  # Whether it has trained, or been loaded.
    _is_from_cli = False
    _phases: tuple[str, ...] = ()  # The keys of forward, if that is a dict.
    _phase: str | None = None  # The one that the engine is running.
    _training_step_calls = 0  # How often an override has reached `Module.training_step` for this micro-batch.
    _transfer_seed = 0  # For the draws of the transfer hooks on the next batch's passes.

    def _on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        return batch if type(batch) is Passes else super()._on_before_batch_transfer(batch, dataloader_idx)

    def _apply_batch_transfer_handler(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        """Under `global_batch_size`, move the passes one by one, and give Lightning's hooks all of them joined."""
        if type(batch) is not Passes:
            return super()._apply_batch_transfer_handler(batch, device, dataloader_idx)
        moved = []
        for number, one in zip(batch.indices or [0], batch.batches, strict=True):
            if one is not None and not self.moves_batches_plainly:
                rng.seed_on(self.device, rng.derive_seed(self._transfer_seed, "transfer", number))
                one = super()._on_before_batch_transfer(one, dataloader_idx)
            moved.append(None if one is None else super()._apply_batch_transfer_handler(one, device, dataloader_idx))
        delivery = Delivery(batch._replace(batches=moved))
        vars(self)["_delivery"] = delivery
        return delivery.joined

    def _take_delivery(self) -> Delivery | None:
        """Return the passes of the batch that was last moved, if it came in passes."""
        return vars(self).pop("_delivery", None)

    def _own_scalars(self) -> dict[str, Any]:
        """Return its attributes and buffers that are numbers or tensors with one element."""
        found = self._own_attributes() | self._buffers
        return {
            name: value
            for name, value in found.items()
            if type(value) in (int, float, bool) or (isinstance(value, Tensor) and value.numel() == 1)
        }

    def _own_numbers(self) -> dict[str, Any]:
        """Return the attributes that its user has set to plain numbers."""
        return {name: value for name, value in self._own_attributes().items() if type(value) in (int, float, bool)}

    def _own_attributes(self) -> dict[str, Any]:
        """Return the attributes that its user has set, other than networks and parameters."""
        return {name: value for name, value in vars(self).items() if name not in _NOT_THE_USERS and name[0] != "_"}

    def _loose_attributes(self) -> dict[str, Tensor | nn.Module]:
        """Return the tensors and networks among the keywords that torch does not know of."""
        found = {name: vars(self).get(name) for name in self._keywords}
        for name, value in list(found.items()):
            found |= {f"{name}.{key}": member for key, member in fields_of(value) if isinstance(member, nn.Module)}
        return {name: value for name, value in found.items() if isinstance(value, Tensor | nn.Module)}

    def _move_keywords(self, device: torch.device) -> None:
        for name, value in self._loose_attributes().items():
            moved = value.to(device)
            if isinstance(value, Tensor):
                vars(self)[name] = moved

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move keywords and metrics along with the module. Keywords keep their dtype, and metrics at least 32 bits."""
        here = next(self.parameters(), torch.empty(0)).device
        probe = change(torch.empty(0, dtype=torch.float32, device=here))
        narrowed = [one for one in self.modules() if isinstance(one, Metric)] if probe.element_size() < 4 else []
        with contextlib.ExitStack() as stack:
            for metric in narrowed:
                move = functools.partial(type(metric)._apply, metric, lambda tensor: tensor.to(probe.device))
                stack.enter_context(lightning.overriding(metric, _apply=lambda *_, move=move: move()))
            super()._apply(change, recurse)
        if probe.device != here:
            self._move_keywords(probe.device)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._has_own_weights = True
        super()._load_from_state_dict(*args, **kwargs)

    def parameters(self, recurse: bool = True, *, with_callbacks: bool = True) -> Iterator[nn.Parameter]:
        """Yield the parameters as torch does. `with_callbacks=False` leaves out those that callbacks own."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse, with_callbacks=with_callbacks))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True, *, with_callbacks: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the named parameters as torch does. `with_callbacks=False` leaves out those that callbacks own."""
        if with_callbacks:
            yield from super().named_parameters(prefix, recurse, remove_duplicate)
            return
        seen: set[int] = set()
        for name, parameter in super().named_parameters(recurse=recurse, remove_duplicate=False):
            if not is_callback_owned(name) and not (remove_duplicate and id(parameter) in seen):
                seen.add(id(parameter))
                yield f"{prefix}.{name}" if prefix else name, parameter
