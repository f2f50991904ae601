"""What the engine knows of a Module: its settings, and its place for what callbacks own."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fulmen._support import lightning
from fulmen._support.metrics import Metrics
from fulmen.checkpoint.owned import CallbackModules
from fulmen.checkpoint.weights import is_callback_owned

Parallelize = Callable[[Any, DeviceMesh], object]


class ModuleBase(lightning.QuickTransfer):
    optim: Any
    metrics: Metrics
    micro_batch_size: int | str | None
    on_nonfinite: str
    callbacks_modules: CallbackModules
    callbacks_metrics: nn.ModuleDict
    _parallelize: Parallelize | None
    _check_settings: Callable[[], None]

    def parameters(self, recurse: bool = True, *, with_callbacks: bool = True) -> Iterator[nn.Parameter]:
        """torch's `parameters`. `with_callbacks=False` leaves out those that callbacks own."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse, with_callbacks=with_callbacks))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True, *, with_callbacks: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """torch's `named_parameters`. `with_callbacks=False` leaves out those that callbacks own."""
        if with_callbacks:
            yield from super().named_parameters(prefix, recurse, remove_duplicate)
            return
        seen: set[int] = set()
        for name, parameter in super().named_parameters(recurse=recurse, remove_duplicate=False):
            if not is_callback_owned(name) and not (remove_duplicate and id(parameter) in seen):
                seen.add(id(parameter))
                yield f"{prefix}.{name}" if prefix else name, parameter
