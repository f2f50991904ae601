"""`optimizer.step(closure)`, where the closure runs the whole window again on every rank."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fulmen.engine.algorithms.gradient_cache import GradientCache, differs, not_repeatable
from fulmen.engine.algorithms.window import Piece, Window
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.optimization import gradients
from fulmen.engine.optimization.loop import OptimizationLoop
from fulmen.engine.optimization.optimizer import ManagedOptimizer


class _NotFinite(Exception):
    """Leaves the optimizer's step. Its argument is "loss" or "gradient"."""


class Closures:
    def __init__(self, window: Window, cache: GradientCache, loop: OptimizationLoop) -> None:
        self.window, self.cache, self.loop = window, cache, loop
        self.accumulator, self.reducer, self.updater = loop.accumulator, loop.reducer, loop.updater
        self.checked: set[str] = set()  # Optimizers whose forward is known to repeat itself.

    def step(self, managed: ManagedOptimizer, first_loss: float) -> str | None:
        """The first evaluation's gradients are in place. Returns what was not finite, if the step is taken back."""
        optimizer, parameters = managed.optimizer, managed.parameters
        if managed.name not in self.checked:
            self._check_repeatable(managed, first_loss)
        # LBFGS begins by asking for what is there already.
        answers = [_on_host(first_loss)] if type(optimizer) is torch.optim.LBFGS else []
        weights = [(p, p.detach().clone()) for p in parameters if self.loop.guard.policy != "ignore"]
        try:
            with self._other_gradients_aside(managed):
                optimizer.step(lambda: answers.pop() if answers else self._evaluate(managed))  # type: ignore[arg-type, return-value]
        except _NotFinite as error:
            for parameter, value in weights:
                parameter.detach().copy_(value)
            if isinstance(optimizer, torch.optim.LBFGS):  # Its history has led there, and is half updated.
                optimizer.state.clear()
            return str(error)
        return None

    def _check_repeatable(self, managed: ManagedOptimizer, first_loss: float) -> None:
        self.checked.add(managed.name)
        with self._other_gradients_aside(None), contextlib.suppress(_NotFinite), self.window.as_in_forward():
            loss = self._evaluate(managed)
            if differs(_on_host(first_loss), loss):
                raise not_repeatable(f"optim.{managed.name}: the loss was {first_loss:.6g}, and then {loss.item():.6g}")

    @contextlib.contextmanager
    def _other_gradients_aside(self, managed: ManagedOptimizer | None) -> Iterator[None]:
        others = [p for other in self.loop.optimizers if other is not managed for p in other.parameters]
        # DDP's may be views of its buckets.
        saved = [p.grad if p.grad is None or self.reducer.ranks.size == 1 else p.grad.clone() for p in others]
        try:
            yield
        finally:
            for parameter, gradient in zip(others, saved, strict=True):
                parameter.grad = gradient

    def _evaluate(self, managed: ManagedOptimizer) -> Tensor:
        """Leaves the clipped mean gradient in place, and returns the mean loss. Both are the same on all ranks."""
        scale, is_checked = self.updater.loss_scale or 1.0, self.loop.guard.policy != "ignore"
        reduction = 1.0  # Of fp16's scale, for this evaluation alone.
        while True:
            with self.accumulator.reduced_by(reduction):
                loss, items = self._run_window(managed)
                factor = self.accumulator.mean_factor(items) / scale if items else 1
            values = gradients.local_gradients(managed.parameters)
            gradients.multiply(values, factor)
            norm = self.reducer.norm(managed.parameters, values) if values and (is_checked or scale > 1) else None
            if not math.isfinite(loss) or norm is None or norm.isfinite() or reduction >= scale:
                break
            reduction *= 4
        if is_checked and not (math.isfinite(loss) and (norm is None or norm.isfinite())):
            raise _NotFinite("gradient" if math.isfinite(loss) else "loss")
        self.updater.clip(managed, values, norm)
        return _on_host(loss)

    def _run_window(self, managed: ManagedOptimizer) -> tuple[float, float]:
        """The mean loss, and the items of all ranks."""
        window, ranks = self.window, self.reducer.ranks
        has_global_loss = window.module._phase in window.batcher.global_phases
        everything = [parameter for one in self.loop.optimizers for parameter in one.parameters]
        for parameter in everything:
            parameter.grad = None
        self.reducer.note_trainable()
        backward: Callable[..., None] = functools.partial(self._backward, managed, has_global_loss)
        outputs: list[StepOutput | None] = []
        with window.again():
            for piece in window.pieces:
                self.cache.drop_graphs()
                outputs.append(window.replay(piece, functools.partial(backward, piece)))
            if has_global_loss:
                outputs.append(self.cache.backward(is_last=True))
        unused = self.reducer.average_gradients(everything) if ranks.size > 1 or self.reducer.has_fixed_order else []
        terms = [(_loss_of(one, managed), one.num_items) for one in outputs if one and one.items_behind(managed.name)]
        mine = ([float(loss) * items for loss, items in terms], [items for _, items in terms], unused)
        totals, counts, all_unused = zip(*ranks.exchange(mine), strict=True)
        # Sorted, so that the order of the sum is the same on any number of ranks.
        total, count = (sum(sorted(itertools.chain(*parts))) for parts in (totals, counts))
        gradients.drop_unused(everything, all_unused)
        return total / (count or math.nan), count

    def _backward(self, managed: ManagedOptimizer, has_global_loss: bool, piece: Piece, output: StepOutput) -> None:
        self.cache.note(piece, output)
        self.reducer.begin_pass(piece.held.pass_number)
        own = {managed.name: _loss_of(output, managed)} if {None, managed.name} & output.losses.keys() else {}
        is_last = piece is self.window.pieces[-1] and not has_global_loss
        with self.loop.full_precision():
            self.accumulator.backward(output._replace(losses=own), 1, 1, is_last=is_last)  # type: ignore[arg-type]


def _on_host(loss: float) -> Tensor:
    return torch.tensor(loss, dtype=torch.float64, device="cpu")


def _loss_of(output: StepOutput, managed: ManagedOptimizer) -> Tensor:
    return output.losses[managed.name if managed.name in output.losses else None]
