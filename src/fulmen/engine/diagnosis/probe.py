"""This file runs forward and backward on some samples apart from the run, and measures what they give."""

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fulmen._support.batch import duplicate
from fulmen._support.names import uncompiled
from fulmen._support.sharding import is_sharded, local_part
from fulmen.engine import rehearsal
from fulmen.engine.batch import MicroBatch, Pass
from fulmen.engine.counting import trial
from fulmen.engine.diagnosis.tracing import Spot, Tracer
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.forward.runner import ForwardRunner, Learner
from fulmen.engine.forward.snapshot import Snapshot
from fulmen.engine.global_loss.arguments import loss_with_graph
from fulmen.engine.logging import means
from fulmen.engine.logging.means import Term
from fulmen.engine.logging.update_log import has_bad_loss, total_loss
from fulmen.engine.optimization.gradients import total_norm
from fulmen.engine.training import Training


@dataclasses.dataclass
class Outcome:
    """`Outcome` holds what one pass has given, on the host."""

    losses: dict[str | None, list[Term]] = dataclasses.field(default_factory=dict)
    grad_norm: float = 0.0  # That of the micro-batch with the largest one.
    in_forward: Spot | None = None
    in_backward: Spot | None = None
    error: str = ""  # What forward has raised.
    lacks_gradient: bool = False  # Whether backward has raised, as reentrant checkpointing or a lack of memory make it.
    is_global: bool = False  # Whether its loss is a `GlobalLoss`, which was taken of this pass alone.

    @property
    def loss(self) -> float:
        return total_loss(self.losses)

    @property
    def has_bad_loss(self) -> bool:
        return has_bad_loss(self.losses)

    @property
    def has_failed(self) -> bool:
        return self.has_bad_loss or bool(self.error) or not math.isfinite(self.grad_norm)


class Probe:
    """Where layers communicate, all ranks must run it equally often, as they do in training. `probing` makes one."""

    def __init__(self, training: Training) -> None:
        self._training, self._module, real = training, training.module, training.runner
        self._runner = runner = ForwardRunner(training.adapter, "fit", None, real.user_log, real.splitter.lockstep)
        runner.splitter, runner.training_step = real.splitter, self._call
        runner.counter.load_state_dict(real.counter.state_dict())
        self._start = Snapshot(self._module, with_numbers=True)
        self._start.take()
        scaler = training.updater.scaler
        self.loss_scale = scaler.get_scale() if scaler else 1.0  # fp16's.
        self._outcome, self._is_traced = Outcome(), False
        self._tracer: Tracer | None = None
        self._first_row = 0
        self._sums: dict[nn.Parameter, Tensor] = {}  # The gradients of the traced passes.

    def rewind(self) -> None:
        """Undo what the forwards so far have left in the module's buffers and attributes."""
        self._start.restore()

    def run(self, one: Pass, batch_index: int, *, is_traced: bool = False) -> Outcome:
        """Run all phases on a copy of the pass. An error that forward raises is part of the outcome."""
        runner, self._outcome, self._is_traced = self._runner, Outcome(), is_traced
        runner.batch_index, data = batch_index, one.data if one.kept is None else one.kept
        learner = Learner(self._backward, before_forward=self._before_forward)
        try:
            for phase in self._training.adapter.phases or (None,):
                with runner.in_phase(phase):
                    output = runner.run(Pass(one.number, duplicate(data), one.seed, one.is_filler), learner)
                for name, loss in output.losses.items():
                    self._note_loss(name, loss, output.weight)
        except Exception as error:  # noqa: BLE001  # The user's code may raise anything, above all on a single sample.
            self._outcome.error = f"{type(error).__name__}: {error}"
            self._outcome.in_forward = Spot(self._tracer.running_layer, []) if self._tracer else None
            for layer in self._module.modules():  # FSDP2 would still take itself to be in that forward.
                with contextlib.suppress(AttributeError, RuntimeError):
                    layer.reset_iter_state()  # type: ignore[operator]
        self._tracer = None
        means.fetch([self._outcome.losses])  # type: ignore[list-item]
        return self._outcome

    def squares_by_layer(self) -> dict[str, float]:
        """Return the squared norm of each layer's gradient, over the traced passes of this rank."""
        squares = defaultdict[str, float](float)
        for name, parameter in self._module.named_parameters():
            if (gradient := self._sums.pop(parameter, None)) is not None:
                layer = uncompiled(name).rpartition(".")[0] or uncompiled(name)
                squares[layer] += float(torch.linalg.vector_norm(gradient.cpu(), dtype=_widest(gradient))) ** 2
        return dict(squares)

    def _before_forward(self, micro_batch: MicroBatch) -> None:
        self._first_row = micro_batch.first_row
        self._tracer = Tracer(self._module, micro_batch.size) if self._is_traced and micro_batch.weight else None

    def _call(self, data: Any, index: int) -> Any:
        """Call the step without the strategy, since DDP would count the call."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._runner.as_in_forward())
            stack.enter_context(rehearsal.without_stepping(self._training, self._manual_backward))
            if self._tracer:
                stack.enter_context(self._tracer.following_forward())
            return self._training.adapter.call("fit", data, index)

    def _manual_backward(self, loss: Tensor, *_: object, **__: object) -> None:
        self._note_loss(str(len(self._outcome.losses)), loss.float().mean(), 1)
        self._measure(loss.mean(), None, 1)

    def _backward(self, micro_batch: MicroBatch, output: StepOutput) -> None:
        losses = output.losses
        if output.global_loss is not None:
            with self._runner.as_in_forward():
                losses = {output.phase: loss_with_graph([output.global_loss])}
            self._outcome.is_global = True
            self._note_loss(output.phase, losses[output.phase], output.weight)
        for name, loss in losses.items():
            self._measure(loss, name, float(output.weight))

    def _note_loss(self, name: str | None, loss: Tensor, weight: float | Tensor) -> None:
        self._outcome.losses.setdefault(name, []).append(Term(loss.detach(), weight))

    def _measure(self, loss: Tensor, optimizer: str | None, weight: float) -> None:
        """Take the gradient of one loss. One without items has its backward too, as other ranks may wait for that."""
        outcome, tracer = self._outcome, self._tracer
        owners = [managed for managed in self._training.optimizers if optimizer in (None, managed.name)]
        parameters: list[Any] = [one for managed in owners for one in managed.parameters if one.requires_grad]
        found: Any = []
        if loss.requires_grad and parameters:
            with contextlib.ExitStack() as stack:
                stack.enter_context(contextlib.suppress(RuntimeError))
                stack.enter_context(torch.autocast(self._module.device.type, enabled=False))
                if tracer:
                    stack.enter_context(tracer.following_backward(loss))
                found = rehearsal.gradients_of(parameters, loss * self.loss_scale)
            outcome.lacks_gradient |= not found
        if not weight:
            return
        pairs = zip(parameters, found, strict=False)
        gradients = {parameter: local_part(one).to_dense() for parameter, one in pairs if one is not None}
        if gradients and math.isfinite(outcome.grad_norm):
            norm = float(total_norm(list(gradients.values()))) / self.loss_scale
            outcome.grad_norm = max(norm, outcome.grad_norm)  # A NaN stays, as it comes first.
        if tracer:
            for parameter, gradient in gradients.items():
                self._sums[parameter] = self._sums.get(parameter, 0) + gradient * (weight / self.loss_scale)
            if not loss.isfinite():
                outcome.in_forward = outcome.in_forward or self._in_pass(tracer.in_forward or Spot(None, []))
            elif tracer.in_backward and not math.isfinite(outcome.grad_norm):
                outcome.in_backward = outcome.in_backward or self._in_pass(tracer.in_backward)

    def _in_pass(self, spot: Spot) -> Spot:
        return spot._replace(rows=[self._first_row + row for row in spot.rows])

    @functools.cached_property
    def is_sharded(self) -> bool:
        return any(map(is_sharded, self._module.parameters()))


def _widest(tensor: Tensor) -> torch.dtype:
    return torch.complex128 if tensor.is_complex() else torch.float64


@contextlib.contextmanager
def probing(training: Training) -> Iterator[Probe]:
    """Yield a probe. Afterwards the run is as it was."""
    with trial.trying(training, keeps_parameters=True):
        yield Probe(training)
