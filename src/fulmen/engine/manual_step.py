"""This file serves manual optimization, in which a module runs backward and steps its optimizers itself."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fulmen._support import lightning
from fulmen.engine.batch import Batch
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.logging import means
from fulmen.engine.logging.means import Term
from fulmen.engine.optimization.gradients import local_gradients
from fulmen.engine.optimization.update import Moment, Update
from fulmen.engine.optimization.updater import UpdateResult
from fulmen.engine.training import Training
from fulmen.engine.window import Window

_CALLED_BY_THE_STEP = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")


class ManualStep:
    """`ManualStep` takes the place of `Step`.

    A window is one batch, and `global_step` rises as often as an optimizer steps.
    """

    def __init__(self, training: Training) -> None:
        self.training = training
        self._output: StepOutput | None = None
        self.losses: list[Tensor] = []  # Those that the latest step has given to backward.
        self._norms: dict[str, Tensor] = {}  # By optimizer, that of the gradients that it has last stepped on.

    def run_batch(self, window: Window, batch: Batch) -> None:
        training = self.training
        training.runner.batch_index = batch.index
        with contextlib.ExitStack() as stack:
            stack.enter_context(lightning.counting_manual_steps(training.trainer))
            stack.enter_context(training.hooks.drawing_apart(*_CALLED_BY_THE_STEP))
            strategy, self.losses, self._norms = training.trainer.strategy, [], {}
            backward = functools.partial(self._note_loss, strategy.backward)
            step = functools.partial(self._note_norm, strategy.optimizer_step)
            stack.enter_context(lightning.overriding(strategy, backward=backward, optimizer_step=step))
            for one in batch.passes:
                self._output = training.runner.run(one)

    def _note_loss(self, backward: Callable[..., Tensor], loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.losses.append(loss.detach().float().mean() if loss.ndim else loss.detach())
        return backward(loss, *args, **kwargs)

    def _note_norm(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Measure after the step, as its closure may be what makes the gradients, and fp16's scale is off by then."""
        returned = step(optimizer, *args, **kwargs)
        for managed in self.training.optimizers:
            if managed.optimizer is optimizer and (values := local_gradients(managed.parameters)):
                self._norms[managed.name] = self.training.updater.reducer.norm(managed.parameters, values)
        return returned

    def finish(self, window: Window, moment: Moment, payload: object) -> UpdateResult:
        """Describe what the step has done. `payload` rides along to the other ranks."""
        training, history = self.training, self.training.updater.history
        own_items = self._output.num_items if self._output else 0
        terms = {"": [Term(sum(self.losses[1:], self.losses[0]), own_items)]} if self.losses else {}
        norms = {name: [Term(norm, 1)] for name, norm in self._norms.items()}
        is_read = training.updater.is_watched or training.hooks.has_listener("on_after_update")
        if is_read := is_read or training.module.device.type == "cpu":
            means.fetch([terms, norms])
        mine = (training.trainer.global_step - window.step, own_items, payload, terms if is_read else {})
        steps, items, payloads, everyones = zip(*training.ranks.exchange(mine), strict=True)
        training.ranks.count_update()
        training.inspector.after_update()
        training.updater.reducer.share_buffers()
        names = tuple(managed.name for managed in training.optimizers) if steps[0] else ()
        joint = means.joined(everyones) if is_read else terms
        losses: dict[str | None, list[Term]] = {None: joint[""]} if joint else {}
        by_name = {name: own[0] for name, own in norms.items()}
        update = Update(moment.step, "applied", names, sum(items), moment.ends_epoch, losses, by_name)
        assert history is not None
        history.add(update, moment, is_read=is_read)
        if moment.is_logging_step:
            history.read()
        return UpdateResult(update, payloads, [], None, steps[0])

    def take_outputs(self, batch: Batch | None) -> dict[str, Any] | None:
        """Return what the step has, for the batch's end hooks."""
        output, self._output = self._output, None
        if output is None:
            return None
        if output.state.get("loss") is None:
            output.state.pop("loss", None)
        return self.training.adapter.for_hooks(output.state)

    def end_update(self) -> None:
        """Do nothing, as the gradients are the module's to clear."""
