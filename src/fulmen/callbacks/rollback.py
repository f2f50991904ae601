"""`Rollback` goes back to healthy weights when training has diverged, while the data and the schedule go on."""

import dataclasses
import math
import statistics
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from fulmen._support import config, lightning, messages
from fulmen.callbacks._shared.saved_moment import SavedMoment
from fulmen.engine.callback import Callback, Context, Update

_LOSSES_IN_A_LEVEL = 50
_LOSSES_TO_JUDGE = 10  # A level needs this many, and trouble must last as long.
_LONGEST_WITHOUT_FINITE = 20  # The run itself gives up after 25.
_TESTS_TO_ACCEPT = 10  # If the data is to blame this often in a row, its loss is the new level.
_UPDATES_TO_SETTLE = 30  # After a shock, momentum may carry the weights away so slowly that the level would follow.
_SHOCK = 10  # A loss that is this many margins above the level.
_ROOM_FOR_RIVALS = 25  # Losses that work against each other, as a GAN's do, swing this much more.


@dataclasses.dataclass
class _Watch:
    """`_Watch` holds what is known of the loss. It follows from the updates alone, so it is the same on all ranks."""

    losses: list[float] = dataclasses.field(default_factory=list)  # The latest ones that were not far above the level.
    first_level: float | None = None
    recent: list[bool] = dataclasses.field(default_factory=list)  # Whether each of the latest updates was in trouble.
    not_finite: int = 0  # In a row.
    updates: int = 0
    since_snapshot: int = 0  # The healthy updates since the latest snapshot or rollback.
    unsettled: int = 0  # For this many more healthy updates the level stands still, and no snapshot is taken.
    blamed_on_data: int = 0  # Tests in a row.
    has_doubt: bool = False  # Whether the latest test has found a mild divergence, which a second must confirm.
    tries: int = 0  # Rollbacks without a healthy stretch between them.
    rollbacks: int = 0


class Rollback(Callback):
    """`Rollback` goes back to the weights and optimizer state of a healthy moment when training has diverged.

    Training has diverged if the loss stays far above its level, or updates stay non-finite, and earlier weights do well
    on the very same batch. If they do not, the data has changed, and nothing happens. The data, the schedules and
    `global_step` go on, so the bad stretch is passed over. The value `rollbacks` counts how often it has gone back.

    Args:
        every: The updates between two snapshots. In the first stretch of that length it takes a few more.
        keep: How many snapshots it holds, in host memory and in each checkpoint.
        tries: After this many rollbacks with no healthy stretch between them, it raises an error.

    Example:
        fulmen.fit(module, data, max_steps=10_000, callbacks=[fulmen.callbacks.Rollback(every=200)])
    """

    priority = 100  # An average has followed the update before it is copied or put back.

    def __init__(self, every: int = 100, *, keep: int = 3, tries: int = 4) -> None:
        self.every = config.whole_number(every, "Rollback.every")
        self.keep = config.whole_number(keep, "Rollback.keep")
        self.tries = config.whole_number(tries, "Rollback.tries")
        self._watch = _Watch()
        self._snapshots: dict[int, SavedMoment] = {}  # By `global_step`, oldest first.

    def state_dict(self) -> dict[str, Any]:
        snapshots = {step: one.state_dict() for step, one in self._snapshots.items()}
        return {"watch": dataclasses.asdict(self._watch), "snapshots": snapshots}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._watch = _Watch(**state["watch"])
        self._snapshots = {step: SavedMoment(one) for step, one in state["snapshots"].items()}

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        if lightning.is_fresh_fit(trainer, stage):
            self._watch, self._snapshots = _Watch(), {}

    def on_after_update(self, context: Context, update: Update) -> None:
        watch, loss = self._watch, _total(update.loss)
        if loss is None:
            return
        if self._snapshots and update.status == "applied":
            next(reversed(self._snapshots.values())).note_next_update(context)
        norms = update.grad_norms.values() if update.status != "overflow" else ()
        is_finite = all(map(math.isfinite, (loss, *norms)))
        level, margin = self._level(has_rivals=len(context.optimizers) > 1 and _has_own_losses(context, update))
        is_troubled = not is_finite or loss > level + margin
        watch.updates += 1
        watch.not_finite = 0 if is_finite else watch.not_finite + 1
        patience = _LOSSES_TO_JUDGE * 2**watch.tries  # What has caused the trouble may need time to pass.
        watch.recent = [*watch.recent, is_troubled][-patience:]
        if not watch.unsettled and is_finite and loss > level + _SHOCK * margin:
            watch.unsettled = _UPDATES_TO_SETTLE
        if not is_troubled:
            self._note_healthy(context, loss, is_applied=update.status == "applied")
        elif sum(watch.recent) >= 0.8 * patience or watch.not_finite >= min(patience / 2, _LONGEST_WITHOUT_FINITE):
            watch.recent, watch.not_finite, watch.unsettled = [], 0, _UPDATES_TO_SETTLE
            self._heal(context, loss, level, margin, is_finite=is_finite)
        if watch.rollbacks:
            context.log("rollbacks", watch.rollbacks)

    def _level(self, *, has_rivals: bool) -> tuple[float, float]:
        """Return the usual loss, and by how much a loss must exceed it to be far above.

        That is more than its scatter, a good part of its size, and a good part of all that training has gained.
        """
        losses, first = self._watch.losses, self._watch.first_level
        if first is None or len(losses) < _LOSSES_TO_JUDGE:  # So far only an explosion can be told.
            return (losses[0], _SHOCK * max(1, abs(losses[0]))) if losses else (0, math.inf)
        level = statistics.median(losses[-2 * _LOSSES_TO_JUDGE :])
        scatter = math.dist(losses[1:], losses[:-1]) / math.sqrt(2 * len(losses))  # A steady fall is no scatter.
        return level, max(4 * scatter, abs(level) / 4, (first - level) / 4) * (_ROOM_FOR_RIVALS if has_rivals else 1)

    def _note_healthy(self, context: Context, loss: float, *, is_applied: bool) -> None:
        watch = self._watch
        watch.since_snapshot += 1
        if watch.unsettled:
            watch.unsettled -= 1
            return
        watch.losses = [*watch.losses, loss][-_LOSSES_IN_A_LEVEL:]
        if watch.first_level is None and len(watch.losses) == _LOSSES_TO_JUDGE:
            watch.first_level = statistics.median(watch.losses)
        if not is_applied or any(watch.recent[-3:]):
            return
        watch.blamed_on_data, watch.has_doubt = 0, False
        # At first the loss falls fast, and only a recent snapshot is near its level.
        if watch.since_snapshot >= min(self.every, watch.updates / 2):
            self._snapshots[context.trainer.global_step] = SavedMoment.of(context)
            self._snapshots = dict(list(self._snapshots.items())[-self.keep :])
            watch.since_snapshot = watch.tries = 0

    def _heal(self, context: Context, loss: float, level: float, margin: float, *, is_finite: bool) -> None:
        watch, now = self._watch, context.trainer.global_step
        steps = self._sound_snapshots(context, level, margin, is_finite=is_finite)
        is_mild = is_finite and loss < level + _SHOCK * margin and not watch.tries
        watch.has_doubt = bool(steps) and is_mild and not watch.has_doubt
        if watch.has_doubt:  # After a change in the data the live weights soon catch up.
            return
        if not steps:
            watch.blamed_on_data += 1
            if is_finite and watch.blamed_on_data >= _TESTS_TO_ACCEPT:
                watch.losses, watch.first_level, watch.blamed_on_data, watch.unsettled = [], None, 0, 0
            return
        trouble = f"the loss is {loss:.4g}, where it was about {level:.4g}" if is_finite else "updates are not finite"
        if watch.tries >= self.tries:
            raise RuntimeError(
                f"Rollback: at step {now} {trouble}, although training has gone back {watch.tries} times in a row. "
                "Lower the learning rate or clip the gradients. fulmen.explain shows what happens in an update."
            )
        is_last_try = 0 < watch.tries == self.tries - 1  # The newest may have the trouble in its optimizer's state.
        target = steps[-1 if is_last_try else 0]
        self._snapshots[target].restore(context)
        self._snapshots = {step: one for step, one in self._snapshots.items() if step in steps}
        watch.tries, watch.rollbacks = watch.tries + 1, watch.rollbacks + 1
        watch.since_snapshot = watch.blamed_on_data = 0
        context.log("rollbacks", watch.rollbacks)
        context.flush_log()
        messages.warn(f"Rollback: at step {now} {trouble}. Training goes on from the weights of step {target}.")

    def _sound_snapshots(self, context: Context, level: float, margin: float, *, is_finite: bool) -> list[int]:
        """Return the steps, newest first, of the snapshots that do well on a batch on which the live weights do not."""
        live_loss = context.recompute_loss()
        if live_loss is None:
            return [] if is_finite else list(reversed(self._snapshots))
        if is_finite and live_loss <= level + margin / 2:
            return []
        excess = live_loss - level if is_finite and math.isfinite(live_loss) else math.inf
        limit = level + (min(excess / 2, max(margin, excess / 10)) if excess < math.inf else math.inf)
        live, steps = SavedMoment.of(context, with_optimizers=False), []
        for step, snapshot in reversed(self._snapshots.items()):
            snapshot.restore_weights(context)
            if (loss := context.recompute_loss()) is not None and -math.inf < loss < limit:
                steps.append(step)
        live.restore_weights(context, in_full=True)
        return steps


def _total(loss: float | dict[str, float] | None) -> float | None:
    return sum(loss.values()) if isinstance(loss, dict) else loss


def _has_own_losses(context: Context, update: Update) -> bool:
    return isinstance(update.loss, dict) or not context.module.automatic_optimization
