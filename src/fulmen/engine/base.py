"""This file holds what the engine knows of a `fulmen.Module`: its settings, and its place for what callbacks own."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torchmetrics import Metric

from fulmen._support import lightning
from fulmen._support.batch import fields_of
from fulmen._support.metrics import Metrics
from fulmen.checkpoint.owned import CallbackModules
from fulmen.checkpoint.weights import is_callback_owned

Parallelize = Callable[[Any, DeviceMesh], object]
WORKING_DIR = "system.working_dir"


class _Default(str):
    """`_Default` marks a default, so that it can be told from the same word given on purpose."""

    def __reduce__(self) -> str:
        return "DEFAULT_POLICY"


DEFAULT_POLICY: str = _Default("skip")


class ModuleBase(LightningModule):
    """`ModuleBase` declares the part of `fulmen.Module` that the engine reads, so that it need not import that."""

    optim: Any
    metrics: Metrics
    micro_batch_size: int | str | None
    on_nonfinite: str
    callbacks_modules: CallbackModules
    callbacks_metrics: nn.ModuleDict
    _parallelize: Parallelize | None
    _forward_function: Any
    _check_settings: Callable[[], None]
    _has_initial_weights: Callable[[], bool]
    _note_initial_weights: Callable[[], None]
    _keywords: tuple[str, ...] = ()  # The names of the attributes that it was built with.
    _references: Mapping[str, str] = {}  # For hparams from the environment: what is stored in their place.
    _has_own_weights: bool = False  # Whether it has been loaded, or is a copy of one that has trained.
    _is_from_cli: bool = False
    _phases: tuple[str, ...] = ()  # The keys of forward, if that is a dict.
    _training_step_calls: int = 0  # How often an override has reached `Module.training_step` for this micro-batch.

    def _loose_attributes(self) -> dict[str, Tensor | nn.Module]:
        """Return the tensors and networks among the keywords that torch does not know of."""
        found = {name: vars(self).get(name) for name in self._keywords}
        for name, value in list(found.items()):
            found |= {f"{name}.{key}": member for key, member in fields_of(value) if isinstance(member, nn.Module)}
        return {name: value for name, value in found.items() if isinstance(value, Tensor | nn.Module)}

    def _move_keywords(self, target_for: Callable[[torch.device], torch.device]) -> None:
        """Move each keyword from where it is, which need not be where the networks are."""
        for name, value in self._loose_attributes().items():
            if isinstance(value, Tensor):
                vars(self)[name] = value.to(target_for(value.device))
            elif (first := next(itertools.chain(value.parameters(), value.buffers()), None)) is not None:
                value.to(target_for(first.device))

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
        self._move_keywords(lambda device: change(torch.empty(0, device=device)).device)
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
