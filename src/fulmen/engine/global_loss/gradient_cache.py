"""This file computes the gradient of a `GlobalLoss`, with one micro-batch's activations alive at a time.

Forward's first run keeps only the function's arguments. The function's backward gives their gradients. Forward then
runs on each micro-batch again, with the same draws, and sends those on. The last one has kept its graph instead.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._support import rng
from fulmen._support.names import listing
from fulmen.engine.batch import MicroBatch
from fulmen.engine.forward.output import StepOutput, without_graph
from fulmen.engine.global_loss.arguments import ArgumentReader, Arguments, may_compare, tensors_of
from fulmen.engine.global_loss.loss import GlobalLoss
from fulmen.engine.global_loss.whole_batch import WholeBatch
from fulmen.engine.hooks import Hooks
from fulmen.engine.optimization.updater import Updater
from fulmen.engine.parallel.base import ARGUMENTS, FUNCTION
from fulmen.engine.replay import Replay
from fulmen.engine.window import Window

Gradients = list[Tensor | None]  # Those of one micro-batch's arguments.


class _Inject(torch.autograd.Function):
    """`_Inject` makes a loss whose backward passes on given gradients.

    They carry their weight and fp16's scale already.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: Sequence[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients


class GradientCache:
    """`GradientCache` holds the current phase's micro-batches' arguments, and turns them into the window's gradient."""

    def __init__(self, replay: Replay, updater: Updater, hooks: Hooks) -> None:
        self._replay, self._runner, self._module = replay, replay.runner, replay.runner.module
        self._accumulator, self._reducer, self._hooks = updater.accumulator, updater.reducer, hooks
        self._reader = ArgumentReader(self._module)
        self._arguments: dict[MicroBatch, Arguments] = {}
        self._losses: dict[MicroBatch, GlobalLoss] = {}  # Those whose graphs are alive.

    def note(self, micro_batch: MicroBatch, data: object, output: StepOutput) -> None:
        """Keep what forward has returned for one of the window's micro-batches, which had this `data`."""
        self._arguments.pop(micro_batch, None)
        if output.global_loss is not None:
            self._losses[micro_batch] = output.global_loss
            self._arguments[micro_batch] = self._reader.read(micro_batch, data, output)

    def drop_graphs(self) -> None:
        """Free the activations of the micro-batches that can run again. Call it before the next forward."""
        self._losses = {one: loss for one, loss in self._losses.items() if not self._replay.can_repeat(one)}

    def clear(self) -> None:
        self._arguments, self._losses = {}, {}

    def backward(self, window: Window, *, is_last: bool) -> StepOutput | None:
        """Run the function and add its gradient. It returns None if no rank has an item. All ranks must call this.

        `is_last` says that the ranks' gradients are averaged next.
        """
        module, reducer, phase = self._module, self._reducer, self._runner.adapter.phase
        micro_batches = [one for one in window.micro_batches if one in self._arguments]
        reducer.forget_global_loss()
        parts = [self._arguments[one] for one in micro_batches]
        whole = WholeBatch(parts, self._reader, module, reducer.ranks, is_in_passes=self._replay.is_in_passes)
        if not whole.num_items:
            return None
        latest, seed = self._latest_loss(micro_batches), rng.derive_seed(window.seed, phase, "function")
        with torch.enable_grad(), self._runner.as_in_forward():
            output = self._runner.named_by_phase(whole.evaluate(latest, seed))
        del latest
        if not micro_batches:
            return without_graph(output)
        (loss,) = output.losses.values()
        only = self._accumulator.inputs_for(phase)
        if loss.requires_grad:
            inputs = only if only is None else [*only, *(one for one in whole.tensors if one.requires_grad)]
            reducer.begin_pass(0 if whole.has_first_rows else None, FUNCTION)
            callers = 1 if reducer.has_fixed_order else whole.callers  # Those whose gradients count.
            self._hooks.before_backward(rng.derive_seed(seed, "backward"), (seed,))
            with torch.enable_grad():
                weight = self._accumulator.weight_of(whole.num_items / callers)
                reducer.backward(loss, weight, inputs, retain=False, is_last=False)
        elif any(parameter.requires_grad for parameter in only or module.parameters()):
            raise ValueError(
                "GlobalLoss: the function's result depends on no trainable parameter. Look for a .detach() or "
                "no_grad(). To add nothing from a batch, return None as the loss."
            )
        output = without_graph(output)
        gradients = dict(zip(micro_batches, whole.gradients(is_counted_once=reducer.has_fixed_order), strict=True))
        self._backward_from_arguments(window, gradients, loss.detach(), only, is_last=is_last)
        return output

    def _latest_loss(self, micro_batches: Sequence[MicroBatch]) -> GlobalLoss | None:
        """Return a `GlobalLoss` of the window, for its function. If all are gone, forward runs once more."""
        found = [self._losses[one] for one in micro_batches if one in self._losses]

        def keep_loss(_: MicroBatch, output: StepOutput) -> None:
            if output.global_loss is not None:
                found.append(output.global_loss)

        if micro_batches and not found:
            with self._replay.rewound():
                self._replay.repeat(micro_batches[0], keep_loss)
            _require_repeatable(bool(found), ["loss"])
        return found[-1] if found else None

    def _backward_from_arguments(
        self,
        window: Window,
        gradients: dict[MicroBatch, Gradients],
        value: Tensor,
        only: list[Tensor] | None,
        *,
        is_last: bool,
    ) -> None:
        """Run each micro-batch's backward from the gradients of its arguments. `value` is the whole loss, for hooks."""
        replay, reducer, phase = self._replay, self._reducer, self._runner.adapter.phase
        if reducer.has_collective_layers:  # Other ranks wait for each backward, also a filler's.
            for one, found in gradients.items():
                pairs = zip(found, self._arguments[one].tensors, strict=True)
                found[:] = [torch.zeros_like(tensor) if given is None else given for given, tensor in pairs]
        waiting = [one for one, found in gradients.items() if only != [] and _needs_any(self._arguments[one], found)]
        differences: list[tuple[str, Tensor]] = []

        def send(one: MicroBatch, loss: GlobalLoss) -> None:
            waiting.remove(one)
            pairs = zip(tensors_of(loss), gradients[one], strict=True)
            tensors, given = zip(*((t, g) for t, g in pairs if t.requires_grad and g is not None), strict=True)
            reducer.begin_pass(None if one.source.is_filler else one.source.number, ARGUMENTS)
            self._hooks.before_backward(*one.backward_of(window.seed, phase))
            with torch.enable_grad():
                injected = _Inject.apply(value, given, *tensors)
                reducer.backward(injected, 1, only, retain=False, is_last=is_last and not waiting)
            self._losses.pop(one, None)

        def check_and_send(one: MicroBatch, _: MicroBatch, output: StepOutput) -> None:
            if one in waiting:
                differences.extend(self._compare(self._arguments[one], output.global_loss))
                assert output.global_loss is not None
                send(one, output.global_loss)

        latest = window.micro_batches[-1]
        must_wait = reducer.has_fixed_order and latest.rows is not None  # For its pass's earlier micro-batches.
        if latest in waiting and latest in self._losses and not must_wait:
            send(latest, self._losses[latest])
        if not waiting:
            return
        with replay.rewound():
            for one in window.micro_batches:
                if one in waiting and one in self._losses:
                    send(one, self._losses[one])
                elif waiting and replay.can_repeat(one) and (one in waiting or one.weight):
                    replay.repeat(one, functools.partial(check_and_send, one))
        names = [name for name, is_different in differences if is_different]  # Only now is the device waited for.
        _require_repeatable(not names, list(dict.fromkeys(names)))

    def _compare(self, first: Arguments, loss: GlobalLoss | None) -> list[tuple[str, Tensor]]:
        """Return each argument's name, and whether it differs from the first time, as a tensor on its device."""
        now = tensors_of(loss) if loss else []
        _require_repeatable([one.shape for one in first.tensors] == [one.shape for one in now], ["shapes"])
        if not may_compare(self._module):
            return []
        with self._runner.as_in_forward():
            return [(name, differs(*pair)) for name, *pair in zip(first.names, first.tensors, now, strict=True)]


def _needs_any(arguments: Arguments, gradients: Gradients) -> bool:
    """Say whether any argument that needs a gradient has got one."""
    return any(needs and one is not None for needs, one in zip(arguments.need_gradients, gradients, strict=True))


def _require_repeatable(is_same: bool, names: Sequence[str]) -> None:
    if not is_same:
        raise not_repeatable(f"GlobalLoss: forward gave other values ({listing(names)})")


@torch.no_grad()
def differs(before: Tensor, now: Tensor) -> Tensor:
    """Say whether two tensors differ by more than nondeterministic kernels explain. A NaN is left to the guard."""
    if not (before.is_floating_point() or before.is_complex()):
        return (before != now).any()
    is_coarse = before.element_size() < 4 or torch.is_autocast_enabled(before.device.type)
    before, now = (one.to(torch.promote_types(one.dtype, torch.float32)) for one in (before, now))
    return torch.linalg.vector_norm(now - before) > (2e-2 if is_coarse else 1e-3) * torch.linalg.vector_norm(before)


def not_repeatable(what: str) -> ValueError:
    """Return the error for a forward that gives other values when it runs again. `what` begins its sentence."""
    return ValueError(
        f"{what} when it ran again on the same batch and weights. fulmen repeats the draws of torch's, Python's and "
        "NumPy's global generators, and puts buffers back. Draw from those, not from a generator or an iterator of "
        "your own, and keep what forward changes in a buffer."
    )
