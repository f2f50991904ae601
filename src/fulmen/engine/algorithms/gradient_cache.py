"""The gradient of a `GlobalLoss`, with one micro-batch's activations alive at a time.

The first pass keeps only the function's arguments. The function's backward gives their gradients. A second pass
runs each micro-batch again, with the same draws, and sends those on. The last one has kept its graph instead.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._support.names import listing
from fulmen.engine.algorithms.arguments import read_arguments, tensors_of
from fulmen.engine.algorithms.whole_batch import WholeBatch, may_compare
from fulmen.engine.algorithms.window import Piece, Window
from fulmen.engine.forward.global_loss import GlobalLoss
from fulmen.engine.forward.output import StepOutput, without_graph
from fulmen.engine.optimization.loop import OptimizationLoop
from fulmen.engine.parallel.base import ARGUMENTS, FUNCTION


class _Inject(torch.autograd.Function):
    """A loss whose gradients are given. They carry their weight and fp16's scale already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: Sequence[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients


class GradientCache:
    def __init__(self, window: Window, loop: OptimizationLoop) -> None:
        self.window, self.loop, self.batcher = window, loop, window.batcher
        self._inspected: set[str | None] = set()  # Phases.

    def note(self, piece: Piece, output: StepOutput) -> None:
        """After a piece's first pass."""
        piece.loss, piece.arguments, part = output.global_loss, None, self.batcher.current
        if piece.loss is not None:
            details = (piece.held.index, part.size, output.num_items, part.is_weightless)
            piece.arguments = read_arguments(piece.loss, part.batch, *details)

    def drop_graphs(self) -> None:
        """Before the next forward."""
        for piece in self.window.pieces:
            piece.loss = None if piece.random else piece.loss

    def backward(self, *, is_last: bool) -> StepOutput | None:
        """Run the function, and add its gradient. A collective. None if no rank has an item.

        `is_last`: the ranks' gradients are averaged next.
        """
        module, accumulator = self.window.module, self.loop.accumulator
        pieces = [piece for piece in self.window.pieces if piece.arguments]
        reducer, parts = self.loop.reducer, [piece.arguments for piece in pieces if piece.arguments]
        reducer.forget_global_loss()
        whole = WholeBatch(parts, module, reducer.ranks, self.window.passes.seed if self.window.passes else None)
        if not whole.num_items:
            return None
        if module._phase not in self._inspected:
            self._inspected.add(module._phase)
            whole.warn_of_constants()
        with self.window.as_in_forward():
            place = (module.global_step, module._phase)
            output = self.batcher.named(whole.evaluate(self._latest_loss(pieces), place))
        if pieces:
            (loss,), only = output.losses.values(), accumulator.inputs_for(module._phase)
            if not loss.requires_grad and any(parameter.requires_grad for parameter in only or module.parameters()):
                raise ValueError(
                    "GlobalLoss: the function's result depends on no trainable parameter. Look for a .detach() or "
                    "no_grad(). To add nothing from a batch, return None as the loss."
                )
            if loss.requires_grad:
                inputs = only if only is None else [*only, *(one for one in whole.tensors if one.requires_grad)]
                reducer.begin_pass(0 if whole.has_first_rows else None, FUNCTION)
                callers = 1 if reducer.has_fixed_order else whole.callers  # Those whose gradients count.
                self._backward(loss, accumulator.weight_of(whole.num_items / callers), inputs, is_last=False)
            output = without_graph(output)
            gradients = whole.gradients(is_counted_once=reducer.has_fixed_order)
            self._second_pass(dict(zip(pieces, gradients, strict=True)), loss.detach(), only, is_last)
        return output if pieces else without_graph(output)

    def _latest_loss(self, pieces: Sequence[Piece]) -> GlobalLoss | None:
        """It is gone if the window's last forward returned something else. Only its function is needed."""
        found = [piece.loss for piece in pieces if piece.loss]
        if pieces and not found:
            with self.window.again():
                self.window.replay(pieces[0], lambda output: found.extend(filter(None, [output.global_loss])))
            self._require_repeatable(bool(found), ["loss"])
        return found[-1] if found else None

    def _second_pass(
        self, gradients: dict[Piece, list[Tensor | None]], value: Tensor, only: list[Tensor] | None, is_last: bool
    ) -> None:
        if self.loop.reducer.has_collective_layers:  # Other ranks wait for each backward, also a filler's.
            for piece, found in gradients.items():
                for index, tensor in enumerate(piece.arguments.tensors if piece.arguments else ()):
                    found[index] = torch.zeros_like(tensor) if found[index] is None else found[index]
        waiting = [
            piece
            for piece, found in gradients.items()
            if piece.arguments and only != []
            if any(needs and one is not None for needs, one in zip(piece.arguments.need_gradients, found, strict=True))
        ]

        def send(piece: Piece, loss: GlobalLoss) -> None:
            waiting.remove(piece)
            pairs = zip(tensors_of(loss), gradients[piece], strict=True)
            tensors, given = zip(*((t, g) for t, g in pairs if t.requires_grad and g is not None), strict=True)
            self.loop.reducer.begin_pass(piece.held.pass_number, ARGUMENTS)
            with torch.enable_grad():
                self._backward(_Inject.apply(value, given, *tensors), 1, only, is_last=is_last and not waiting)
            piece.loss = None

        def check_and_send(piece: Piece, output: StepOutput) -> None:
            if piece in waiting:
                self._compare(piece, output.global_loss, differences)
                assert output.global_loss is not None
                send(piece, output.global_loss)

        differences: list[tuple[str, Tensor]] = []
        latest = self.window.pieces[-1]
        must_wait = self.loop.reducer.has_fixed_order and latest.part.rows  # For its pass's earlier micro-batches.
        if latest in waiting and latest.loss and not must_wait:
            send(latest, latest.loss)
        if not waiting:
            return
        with self.window.again():
            for piece in self.window.pieces:
                if piece in waiting and piece.loss:
                    send(piece, piece.loss)
                elif waiting and piece.random and (piece in waiting or not piece.part.is_weightless):
                    self.window.replay(piece, functools.partial(check_and_send, piece))
        names = [name for name, differs in differences if differs]  # Only now is the device waited for.
        self._require_repeatable(not names, list(dict.fromkeys(names)))

    def _backward(self, loss: Tensor, weight: float, only: list[Tensor] | None, *, is_last: bool) -> None:
        with self.loop.full_precision():
            self.loop.reducer.backward(loss, weight, only, retain=False, is_last=is_last)

    def _compare(self, piece: Piece, loss: GlobalLoss | None, differences: list[tuple[str, Tensor]]) -> None:
        assert piece.arguments is not None
        names, before, now = piece.arguments.names, piece.arguments.tensors, tensors_of(loss) if loss else []
        self._require_repeatable([tensor.shape for tensor in before] == [tensor.shape for tensor in now], ["shapes"])
        if may_compare(self.window.module):
            differences += [(name, differs(*pair)) for name, *pair in zip(names, before, now, strict=True)]

    def _require_repeatable(self, is_same: bool, names: Sequence[str]) -> None:
        if not is_same:
            raise not_repeatable(f"GlobalLoss: forward gave other values ({listing(names)})")


@torch.no_grad()
def differs(before: Tensor, now: Tensor) -> Tensor:
    """By more than kernels that are not deterministic explain. A NaN is left to the guard."""
    if not (before.is_floating_point() or before.is_complex()):
        return (before != now).any()
    is_coarse = before.element_size() < 4 or torch.is_autocast_enabled(before.device.type)
    before, now = (one.to(torch.promote_types(one.dtype, torch.float32)) for one in (before, now))
    return torch.linalg.vector_norm(now - before) > (2e-2 if is_coarse else 1e-3) * torch.linalg.vector_norm(before)


def not_repeatable(what: str) -> ValueError:
    return ValueError(
        f"{what} when it ran again on the same batch and weights. fulmen repeats the draws of torch's, Python's and "
        "NumPy's global generators, and puts buffers back. Draw from those, not from a generator or an iterator of "
        "your own, and keep what forward changes in a buffer."
    )
