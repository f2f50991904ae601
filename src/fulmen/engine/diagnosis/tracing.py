"""This file follows one forward and its backward through the layers, to find the first non-finite value."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from fulmen._support.batch import fields_of
from fulmen._support.names import uncompiled
from fulmen._support.sharding import local_part


class Spot(NamedTuple):
    """`Spot` says where a value arose that is not finite."""

    layer: str | None  # None stands for the step's own code, outside all layers.
    rows: list[int]  # The batch's rows that had such a value there. It is empty if that cannot be told.
    operation: str = ""  # In backward, autograd's name for it.


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in a batch or a layer's arguments. A graph keeps its own in attributes."""
    if isinstance(value, Tensor):
        yield value
    elif fields := list(fields_of(value)):
        for _, field in fields:
            yield from tensors_in(field)
    elif callable(to_dict := getattr(value, "to_dict", None)) and hasattr(value, "num_nodes"):
        yield from tensors_in(to_dict())


def nonfinite_in(value: Any, *, may_be_mask: bool = False) -> list[Tensor]:
    """Return a mask of the bad elements for each tensor that has any. With `may_be_mask`, -inf is not one."""
    found = []
    for tensor in map(local_part, tensors_in(value)):
        if tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_nested:
            values = tensor.detach() if tensor.itemsize > 1 else tensor.detach().float()
            is_bad = values.isnan() | (values == math.inf) if may_be_mask else ~values.isfinite()
            if is_bad.any():
                found.append(is_bad)
    return found


def rows_in(masks: list[Tensor], size: int | None) -> list[int]:
    """Return the rows with a bad element, going by those masks that have one row for each sample."""
    by_row = [mask.reshape(size, -1).any(1) for mask in masks if size and mask.ndim and len(mask) == size]
    return sorted({row for mask in by_row for row in mask.nonzero().flatten().tolist()})


class Tracer:
    """`Tracer` serves one call of forward, on a batch with `size` rows."""

    def __init__(self, network: nn.Module, size: int | None) -> None:
        self._network, self._size = network, size
        self._running: list[tuple[str, bool]] = []  # The layers that have begun, and whether each had a bad input.
        self._owners: dict[Any, str | None] = {}  # The layer that has made each of autograd's nodes.
        self.in_forward: Spot | None = None
        self.in_backward: Spot | None = None
        self._is_paused = False

    @contextlib.contextmanager
    def following_forward(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, layer in self._network.named_modules():
                if name and not isinstance(layer, Metric | torch.jit.ScriptModule):
                    begin = functools.partial(self._begin, uncompiled(f"{name}.")[:-1])
                    hooks.enter_context(layer.register_forward_pre_hook(begin, with_kwargs=True))
                    hooks.enter_context(layer.register_forward_hook(self._end))
            yield

    @property
    def running_layer(self) -> str | None:
        """The innermost layer that has begun and not ended, which after an exception is the one that raised it."""
        return self._running[-1][0] if self._running else None

    def _begin(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_paused:
            return
        outer = self.running_layer
        self._claim([args, kwargs], outer)
        self._running.append((name, bool(nonfinite_in([args, kwargs]))))
        self._note(outer, nonfinite_in([args, kwargs], may_be_mask=True))

    def _end(self, layer: nn.Module, args: Any, output: Any) -> None:
        if self._is_paused or not self._running:
            return
        name, had_bad_input = self._running.pop()
        self._claim(output, name)
        if bad := nonfinite_in(output):
            self._note(name, bad)
        elif had_bad_input:  # The layer has dealt with them, as a softmax does with a mask.
            self.in_forward = None

    def _note(self, layer: str | None, bad: list[Tensor]) -> None:
        if bad and self.in_forward is None:
            self.in_forward = Spot(layer, rows_in(bad, self._size))

    def _claim(self, value: Any, layer: str | None) -> None:
        """Give this layer the nodes behind these tensors that no other has yet."""
        waiting = [tensor.grad_fn for tensor in tensors_in(value)]
        while waiting:
            if (node := waiting.pop()) is not None and node not in self._owners and node.next_functions:
                self._owners[node] = layer
                waiting.extend(following for following, _ in node.next_functions)

    @contextlib.contextmanager
    def following_backward(self, loss: Tensor) -> Iterator[None]:
        """Watch the loss's backward during the block, but not a forward that checkpointing repeats there."""
        self._claim(loss, None)
        with contextlib.ExitStack() as hooks:
            hooks.callback(setattr, self, "_is_paused", False)
            self._is_paused = True
            for node, layer in self._owners.items():
                hooks.enter_context(node.register_hook(functools.partial(self._after_node, layer, node.name())))
            yield

    def _after_node(self, layer: str | None, operation: str, gradients: Any, _: Any) -> None:
        if self.in_backward is None and (bad := nonfinite_in(gradients)):
            self.in_backward = Spot(layer, rows_in(bad, self._size), operation)
