"""This file calls `optimizer.step(closure)`, with a closure that runs the whole window again on every rank."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fulmen._support import rng
from fulmen.engine.batch import MicroBatch
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.global_loss.gradient_cache import GradientCache, differs, not_repeatable
from fulmen.engine.optimization import gradients
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.updater import Updater
from fulmen.engine.replay import Replay
from fulmen.engine.window import Window


class _NotFinite(Exception):
    """`_NotFinite` aborts the optimizer's step from inside its closure. The argument is "loss" or "gradient"."""


class Closures:
    """`Closures` steps the optimizers that evaluate the loss again, such as LBFGS."""

    def __init__(self, replay: Replay, cache: GradientCache, updater: Updater, global_phases: set[str | None]) -> None:
        self.replay, self.cache, self.updater, self.global_phases = replay, cache, updater, global_phases
        self.accumulator, self.reducer, self.module = updater.accumulator, updater.reducer, replay.runner.module
        self._checked: set[str] = set()  # The optimizers whose forward is known to repeat itself.

    def step(self, window: Window, managed: ManagedOptimizer, first_loss: float) -> str | None:
        """Step on the gradients that are in place. If the step is taken back, it returns what was not finite."""
        optimizer, parameters = managed.optimizer, managed.parameters
        if managed.name not in self._checked:
            self._check_repeatable(window, managed, first_loss)
        # LBFGS begins by asking for what is there already.
        answers = [_on_host(first_loss)] if type(optimizer) is torch.optim.LBFGS else []
        weights = []
        if self.updater.guard.policy != "ignore":
            weights = [(parameter, parameter.detach().clone()) for parameter in parameters]

        def closure() -> Tensor:
            if answers:
                return answers.pop()
            return self._evaluate(window, managed)

        try:
            with self._other_gradients_aside(managed):
                self.updater.step_optimizer(managed, closure)
        except _NotFinite as error:
            for parameter, value in weights:
                parameter.detach().copy_(value)
            if isinstance(optimizer, torch.optim.LBFGS):  # Its history has led there, and is half updated.
                optimizer.state.clear()
            return str(error)
        return None

    def _check_repeatable(self, window: Window, managed: ManagedOptimizer, first_loss: float) -> None:
        """Run the window once more, and raise if its loss is not `first_loss` again."""
        self._checked.add(managed.name)
        with self._other_gradients_aside(None), contextlib.suppress(_NotFinite), rng.set_aside(self.module.device):
            loss = self._evaluate(window, managed)
            with self.replay.runner.as_in_forward():  # Autocast allows for more rounding.
                is_different = differs(_on_host(first_loss), loss)
            if is_different:
                raise not_repeatable(f"optim.{managed.name}: the loss was {first_loss:.6g}, and then {loss.item():.6g}")

    @contextlib.contextmanager
    def _other_gradients_aside(self, managed: ManagedOptimizer | None) -> Iterator[None]:
        """Restore the other optimizers' gradients after this context. With None, restore those of all optimizers."""
        others = [p for other in self.updater.optimizers if other is not managed for p in other.parameters]
        # Under DDP a gradient may be a view of a bucket, which the next backward overwrites.
        saved = [p.grad if p.grad is None or self.reducer.ranks.size == 1 else p.grad.clone() for p in others]
        try:
            yield
        finally:
            for parameter, gradient in zip(others, saved, strict=True):
                parameter.grad = gradient

    def _evaluate(self, window: Window, managed: ManagedOptimizer) -> Tensor:
        """Act as the closure: leave the clipped mean gradient in place, and return the mean loss.

        Both are the same on all ranks.
        """
        scale, is_checked = self.updater.loss_scale or 1.0, self.updater.guard.policy != "ignore"
        reduction = 1.0  # It divides fp16's scale after an overflow, for this evaluation alone.
        while True:
            with self.accumulator.reduced_by(reduction):
                loss, items = self._run_window(window, managed)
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

    def _run_window(self, window: Window, managed: ManagedOptimizer) -> tuple[float, float]:
        """Run forward and backward on the window again. Return the mean loss, and the items of all ranks."""
        ranks, all_parameters = self.reducer.ranks, self.accumulator.parameters()
        has_global_loss = self.replay.runner.adapter.phase in self.global_phases
        for parameter in all_parameters:
            parameter.grad = None
        self.reducer.note_trainable()
        outputs: list[StepOutput | None] = []
        with self.replay.rewound():
            for one in window.micro_batches:
                self.cache.drop_graphs()
                is_last = one is window.micro_batches[-1] and not has_global_loss
                backward = functools.partial(self._backward, window, managed, one, is_last)
                outputs.append(self.replay.repeat(one, backward))
            if has_global_loss:
                outputs.append(self.cache.backward(window, is_last=True))
        unused = []
        if ranks.size > 1 or self.reducer.has_fixed_order:
            unused = self.reducer.average_gradients(all_parameters)
        terms = [(_loss_of(one, managed), one.num_items) for one in outputs if one and one.items_behind(managed.name)]
        mine = ([float(loss) * items for loss, items in terms], [items for _, items in terms], unused)
        totals, counts, all_unused = zip(*ranks.exchange(mine), strict=True)
        # Sorted, so that the order of the sum is the same on any number of ranks.
        total, count = (sum(sorted(itertools.chain(*parts))) for parts in (totals, counts))
        gradients.drop_unused(all_parameters, all_unused)
        return total / (count or math.nan), count

    def _backward(
        self,
        window: Window,
        managed: ManagedOptimizer,
        recorded: MicroBatch,
        is_last: bool,
        again: MicroBatch,
        output: StepOutput,
    ) -> None:
        """Add the gradient of this optimizer's loss. `recorded` is the window's entry, and `again` its rerun."""
        self.cache.note(recorded, again.data, output)
        self.reducer.begin_pass(None if recorded.source.is_filler else recorded.source.number)
        own: dict[str | None, Tensor] = {}
        if {None, managed.name} & output.losses.keys():
            own[managed.name] = _loss_of(output, managed)
        assert self.updater.hooks is not None
        self.updater.hooks.before_backward(*recorded.backward_of(window.seed, self.replay.runner.adapter.phase))
        self.accumulator.backward(output._replace(losses=own), is_last=is_last)


def _on_host(loss: float) -> Tensor:
    return torch.tensor(loss, dtype=torch.float64, device="cpu")


def _loss_of(output: StepOutput, managed: ManagedOptimizer) -> Tensor:
    return output.losses[managed.name if managed.name in output.losses else None]
