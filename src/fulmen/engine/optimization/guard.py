"""This file decides what happens when an update is dropped: because it is not finite, or because a callback asks."""

from collections.abc import Callable

from torch import Tensor, nn

from fulmen._support import messages
from fulmen.checkpoint.schema import GuardState
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.engine.forward.snapshot import Snapshot
from fulmen.engine.optimization.update import Update

POLICIES = ("skip", "raise", "ignore")
MOST_SKIPS_IN_A_ROW = 25
_FEWEST_TO_JUDGE = 5


class NonFiniteGuard:
    """`NonFiniteGuard` counts dropped updates, and puts the network's buffers back as the window found them."""

    def __init__(self, policy: str, network: nn.Module) -> None:
        self.policy = policy
        self.skipped = 0
        self.examine: Callable[[Update, str], str] | None = None  # It says what is behind a dropped update.
        self._not_finite = self._in_a_row = 0
        self._buffers = Snapshot(network, with_callbacks=False, spares_constants=True)
        self._buffers.take()
        self._has_skipped_on_device: Tensor | bool = False

    def begin_window(self, *, may_be_skipped: bool) -> None:
        """Copy the buffers if the update may be dropped. `may_be_skipped` says that a callback can drop it."""
        if may_be_skipped or self.policy != "ignore":
            self._buffers.take()

    def accept(self) -> None:
        """Note that an update was applied, which ends a series of skips."""
        self._in_a_row = 0

    def skip(self, update: Update, problem: str) -> None:
        """Put the buffers back, count the dropped update, and warn. `problem` completes "The update ..."."""
        self.skipped += 1
        found, topic = self._look_into(update, problem), "finite" if "finite" in problem else "turned down"
        text = f"The update at step {update.step} {problem}, so it is skipped.{found}"
        if not messages.warn_once(f"{text} The value skipped_updates counts any further.", topic=topic) and found:
            messages.info(text)

    def _look_into(self, update: Update, problem: str) -> str:
        """Put the buffers back, and return what is behind the update, after a space."""
        self._buffers.restore()
        found = self.examine(update, problem) if self.examine else ""
        return found and f" {found}"

    def reject(self, update: Update, what: str) -> None:
        """Skip the update or raise, as the policy says. `what` is not finite: the "loss" or the "gradient"."""
        step, problem = update.step, f"has a {what} that is not finite"
        if self.policy == "raise":
            found = self._look_into(update, problem)
            raise FloatingPointError(
                f"The update at step {step} {problem}.{found} With on_nonfinite='skip', such updates are dropped."
            )
        self.skip(update, problem)
        self._in_a_row, self._not_finite = self._in_a_row + 1, self._not_finite + 1
        if self._in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"The update at step {step} {problem}, and that makes {self._in_a_row} in a row. Look at the data "
                "and the learning rate. The warning of the first such update names its sample and layer."
            )
        if self._not_finite >= 2 * MOST_SKIPS_IN_A_ROW:
            self.require_most_applied(step + 1)

    def require_most_applied(self, steps: int) -> None:
        """Raise if most of this many updates were not finite."""
        if self._not_finite >= _FEWEST_TO_JUDGE and 2 * self._not_finite > steps:
            raise FloatingPointError(
                f"{self._not_finite} of {steps} updates were not finite, and so were skipped. Look at the data and the "
                "learning rate. To pass over bad samples on purpose, return None as their loss."
            )

    def skip_unless(self, is_finite: Tensor) -> None:
        """Put the buffers back if `is_finite` is false, without waiting for the device.

        `report_skips_on_device` tells of it later.
        """
        for name, buffer in self._buffers.writable().items():
            if (before := self._buffers.copies.get(name)) is not None and before.shape == buffer.shape:
                buffer.data.copy_(buffer.where(is_finite, before))
        self._has_skipped_on_device = ~is_finite | self._has_skipped_on_device

    def report_skips_on_device(self) -> None:
        """Warn if `skip_unless` has dropped an update. That happens only to a callback's network."""

    def state_dict(self) -> GuardState:
        return {"skipped": self.skipped, "not_finite": self._not_finite, "in_a_row": self._in_a_row}

    def load_state_dict(self, state: GuardState) -> None:
        self.skipped, self._not_finite, self._in_a_row = state["skipped"], state["not_finite"], state["in_a_row"]


class CallbackGuard(NonFiniteGuard):
    """`CallbackGuard` guards a callback's network, whose trouble must neither end the run nor count as the model's."""

    def __init__(self, name: str, network: nn.Module) -> None:
        super().__init__("skip", network)
        self._warning = f"{name} skips updates of its own whose loss or gradient is not finite."

    def reject(self, update: Update, what: str) -> None:
        self._buffers.restore()
        messages.warn_once(self._warning)

    def report_skips_on_device(self) -> None:
        if self._has_skipped_on_device:
            messages.warn_once(self._warning)


def running_statistics(network: nn.Module) -> dict[str, Tensor]:
    """Return the buffers of layers that track running statistics, such as BatchNorm, but not a callback's."""
    return {
        name: buffer
        for prefix, layer in network.named_modules()
        if getattr(layer, "track_running_stats", False) and not is_callback_owned(prefix)
        for name, buffer in layer.named_buffers(prefix, recurse=False)
    }
