"""The step of a module under manual optimization, which runs backward and steps its optimizers itself."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fulmen._support import lightning
from fulmen.engine.batch import Batch
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.optimization.update import Moment, Update
from fulmen.engine.optimization.updater import UpdateResult
from fulmen.engine.training import Training
from fulmen.engine.window import Window

_CALLED_BY_THE_STEP = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")


class ManualStep:
    """Takes the place of `Step`. A window is one batch, and `global_step` rises as often as an optimizer steps."""

    def __init__(self, training: Training) -> None:
        self.training = training
        self._output: StepOutput | None = None
        self.losses: list[Tensor] = []  # Those that the latest step has given to backward, if they were watched.

    def run_batch(self, window: Window, batch: Batch) -> None:
        training = self.training
        training.runner.batch_index = batch.index
        with contextlib.ExitStack() as stack:
            stack.enter_context(lightning.counting_manual_steps(training.trainer))
            stack.enter_context(training.hooks.drawing_apart(*_CALLED_BY_THE_STEP))
            if training.examiner.is_watching:
                strategy, self.losses = training.trainer.strategy, []
                noting = functools.partial(self._note_loss, strategy.backward)
                stack.enter_context(lightning.overriding(strategy, backward=noting))
            for one in batch.passes:
                self._output = training.runner.run(one)

    def _note_loss(self, backward: Callable[..., Tensor], loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.losses.append(loss.detach().float().mean())
        return backward(loss, *args, **kwargs)

    def finish(self, window: Window, moment: Moment, payload: object) -> UpdateResult:
        """Describe what the step has done. `payload` rides along to the other ranks."""
        training = self.training
        mine = (training.trainer.global_step - window.step, self._output.num_items if self._output else 0, payload)
        steps, items, payloads = zip(*training.ranks.exchange(mine), strict=True)
        training.ranks.count_update()
        training.inspector.after_update()
        training.updater.reducer.share_buffers()
        names = tuple(managed.name for managed in training.optimizers) if steps[0] else ()
        update = Update(moment.step, "applied", names, sum(items), moment.ends_epoch, {}, {})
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
