"""This file averages or copies one tensor into another, for every kind of tensor that a network may hold.

Real and complex numbers are averaged. Integers, bools, sparse buffers and quantized codes have no meaningful mean, and
are copied.
"""

from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fulmen._support.sharding import local_part

Pair = tuple[Tensor, Tensor]  # The tensor that is written, and the one that is read.


def is_plain(tensor: Tensor) -> bool:
    """Say whether a tensor, or this rank's shard of it, is an ordinary dense one."""
    return tensor.layout == torch.strided and not (tensor.is_quantized or _is_wrapper(tensor))


def _is_wrapper(tensor: Tensor) -> bool:
    """Say whether a tensor is made of others, as a quantized weight is of its codes and scales."""
    return hasattr(local_part(tensor), "__tensor_flatten__")


def _has_mean(tensor: Tensor) -> bool:
    """Say whether a tensor can hold an average. Floats of 8 bits are codes, which belong to a scale."""
    return is_plain(tensor) and (tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() > 1))


def is_narrow(live: Tensor) -> bool:
    """Say whether a tensor's own type would round a step of a thousandth away, so its average needs a wider one."""
    if _is_wrapper(live):
        return live.requires_grad
    return _has_mean(live) and live.is_floating_point() and live.element_size() < 4


def widened(tensor: Tensor) -> Tensor:
    """Return a tensor's values as an ordinary tensor of 32 bits."""
    return _values(tensor.detach()).to(torch.float32, copy=True)


def new_average(live: Tensor) -> Tensor:
    return widened(live) if is_narrow(live) else live.detach().clone()


def _values(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if _is_wrapper(tensor) else tensor


def writable(destination: Tensor, source: Tensor) -> Pair:
    """Return this rank's parts of a pair. Of an expanded destination, that is the one slice which has memory."""
    destination, source = local_part(destination), local_part(source)
    if is_plain(destination):
        for axis, stride in enumerate(destination.stride()):
            if stride == 0 and destination.shape[axis] > 1:
                destination, source = destination.narrow(axis, 0, 1), source.narrow(axis, 0, 1)
    return destination, source


@torch.no_grad()
def copy(pairs: Iterable[Pair]) -> None:
    for pair in pairs:
        destination, source = writable(*pair)
        if destination.layout not in (torch.strided, torch.sparse_coo):  # These must have room for as many values.
            destination.resize_as_sparse_(source)
        destination.copy_(source)


def surely_finite(network: nn.Module) -> set[Tensor]:
    """Return the tensors that hold an infinity only if training has failed. Any buffer of the user's may be a mask.

    This waits for the device.
    """
    found = {one for layer in network.modules() if isinstance(layer, _NormBase) for one in layer.buffers(recurse=False)}
    checks = {one: local_part(one).isfinite().all() for one in network.parameters() if _can_be_checked(one)}
    return found | {one for one, is_finite in checks.items() if is_finite}


def _can_be_checked(parameter: Tensor) -> bool:
    return not nn.parameter.is_lazy(parameter) and _has_mean(parameter)


class Follower:
    """`Follower` moves averages towards their live tensors.

    Where either is infinite or NaN, the average takes the live value.
    """

    def __init__(self, pairs: Sequence[Pair], finite: Collection[Tensor]) -> None:
        """`finite` are live tensors that need not be searched for such values at each step."""
        self._averaged: list[Pair] = []
        self._searched: list[Pair] = []
        self._sparse: list[Pair] = []
        self._copied: list[Pair] = []
        for average, live in pairs:
            if _has_mean(average):
                self._averaged.append((average, live))
                if live not in finite:
                    self._searched.append((average, live))
            elif live.is_sparse and isinstance(live, nn.Parameter) and live.is_floating_point():
                self._sparse.append((average, live))
            else:
                self._copied.append((average, live))

    @torch.no_grad()
    def step(self, share: float) -> None:
        """Move each average this share of the way."""
        if pairs := [_aligned(*pair) for pair in self._averaged]:
            torch._foreach_lerp_([average for average, _ in pairs], [live for _, live in pairs], share)
        for pair in self._searched:
            average, live = _aligned(*pair)
            average.copy_(torch.where(average.isfinite(), average, live))
        for average, live in self._sparse:
            average.copy_((average + (live.to(average.dtype) - average).coalesce() * share).coalesce())
        copy(self._copied)


def _aligned(average: Tensor, live: Tensor) -> Pair:
    average, live = local_part(average), local_part(live)
    if type(live) not in (Tensor, nn.Parameter):
        live = _values(live)
    if not average.is_contiguous():
        average, live = writable(average, live)
    return average, live.to(average.dtype)
