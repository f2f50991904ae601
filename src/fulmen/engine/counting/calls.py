"""This file observes the calls in which forward takes a mean, and what each of them divides by."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode

from fulmen._support import lightning

Count = float | Tensor  # It is a tensor only where reading it would wait for the device.
_MEAN_REDUCTION = 1  # As autograd stores it.
_OVER_ELEMENTS = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
)


class Call(NamedTuple):
    """`Call` holds one call that has returned a mean."""

    kind: Literal["cross-entropy", "loss", "mean"]
    result: Tensor
    size: int  # The number of terms, ignored ones included.
    labels: Tensor | None = None
    weight: Tensor | None = None
    ignore_index: int = -100

    def items(self) -> Count:
        """Return what it has divided by: its terms, the labels that are not ignored, or the sum of their weights."""
        if self.labels is None:
            return self.size
        counts = self.labels != self.ignore_index
        if self.weight is None:
            count = counts.sum()
        else:
            weights = self.weight.detach()[self.labels.long() * counts] * counts
            count = weights.sum(dtype=torch.float32 if weights.is_mps else torch.float64)
            count = (count * 2**32).round() / 2**32  # Such numbers add up exactly in any order.
        return count.item() if count.is_cpu else count


class CallWatcher(TorchFunctionMode):
    """`CallWatcher` collects in `calls` the means that are taken inside this context.

    `torch.compile` traces through it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._graphs = _count_compiled_graphs()

    def has_compiled(self) -> bool:
        """Say whether anything has been compiled since it was made, such as a function that forward calls."""
        return _count_compiled_graphs() != self._graphs

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function is F.cross_entropy or function is F.nll_loss:
            self._note_cross_entropy(result, *args, **kwargs)
        elif torch.compiler.is_compiling():  # Noting any other call could keep a checkpointed block from compiling.
            pass
        elif function in _OVER_ELEMENTS and _is_mean(result, kwargs):
            self.calls.append(Call("loss", result, args[0].numel()))
        elif function is F.ctc_loss and _is_mean(result, kwargs) and args[0].ndim == 3:
            self.calls.append(Call("loss", result, args[0].shape[1]))
        elif (function is Tensor.mean or function is torch.mean) and args and not result.ndim:
            self.calls.append(Call("mean", result, args[0].numel()))
        return result

    def _note_cross_entropy(
        self,
        result: Tensor,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        if reduction != "mean" or size_average is False or reduce is False:
            return
        if target.is_floating_point():  # These are probabilities, with the classes on the second axis.
            self.calls.append(Call("cross-entropy", result, input.numel() // input.shape[min(1, input.ndim - 1)]))
        else:
            self.calls.append(Call("cross-entropy", result, 0, target, weight, ignore_index))


def _count_compiled_graphs() -> int:
    return counters["stats"]["unique_graphs"] if "stats" in counters else 0


def _is_mean(result: Tensor, options: dict[str, Any]) -> bool:
    return not result.ndim and options.get("reduction") == "mean" and options.get("size_average") is not False


def items_in_graph(loss: Tensor) -> Count | None:
    """Return the items of a cross-entropy from what autograd has saved of it. That needs no watcher."""
    node: Any = loss.grad_fn
    if not hasattr(type(node), "_saved_total_weight") or node._saved_reduction != _MEAN_REDUCTION:
        return None
    if node._saved_weight is None and loss.is_cpu and loss.element_size() >= 4:
        return int(node._saved_total_weight)
    ignore_index = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # It comes without its sign.
    return Call("cross-entropy", loss, 0, node._saved_target, node._saved_weight, ignore_index).items()


def is_compiled(module: nn.Module) -> bool:
    marks = ("_orig_mod", "_compiled_call_impl", "_compile_options", "_compiler_ctx")
    return any((vars(one) | one._modules).get(mark) is not None for one in module.modules() for mark in marks)


def spare_fast_path(encoder: nn.TransformerEncoder) -> contextlib.AbstractContextManager[None]:
    """Hide watchers from an encoder. With one, it would leave its fast path, which gives zeros for padding."""
    forward = encoder.forward

    def unwatched(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return forward(*args, **kwargs)

    return lightning.overriding(encoder, forward=unwatched)
