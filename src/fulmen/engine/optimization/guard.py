"""What happens when an update is dropped: because it is not finite, or because a callback asks."""

from typing import Any

from torch import Tensor, nn

from fulmen._support import messages
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.engine.forward.rollback import Rollback

POLICIES = ("skip", "raise", "ignore")
MOST_SKIPS_IN_A_ROW = 25


class NonFiniteGuard:
    def __init__(self, policy: str, network: nn.Module) -> None:
        self.policy = policy
        self.skipped = 0
        self._in_a_row = 0
        self._statistics = list(running_statistics(network))
        self._buffers = Rollback(network, layers=lambda name: not is_callback_owned(name), spares_constants=True)
        self._buffers.remember()

    def begin_window(self, may_be_skipped: bool) -> None:
        """`may_be_skipped`: by a callback, whatever the policy."""
        if may_be_skipped or self.policy == "skip":
            self._buffers.remember()

    def accept(self) -> None:
        self._in_a_row = 0

    def skip(self, step: int, problem: str) -> None:
        self._buffers.restore()
        self.skipped += 1
        messages.warn(f"The update at step {step} {problem}, so it is skipped ({self.skipped} so far).")

    def reject(self, step: int, what: str) -> None:
        """The "loss" or the "gradient" is not finite."""
        problem = f"has a {what} that is not finite"
        if self.policy == "raise":
            raise FloatingPointError(
                f"The update at step {step} {problem}. With on_nonfinite='skip', such updates are dropped."
            )
        self.skip(step, problem)
        self._in_a_row += 1
        if self._in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"The update at step {step} {problem}, and that makes {self._in_a_row} in a row. Look at the data "
                "and the learning rate; Trainer(detect_anomaly=True) finds the operation."
            )

    def state_dict(self, is_mid_window: bool) -> dict[str, Any]:
        copies = dict(self._buffers.copies)
        statistics = [copies.pop(name) for name in self._statistics if name in copies]
        state = {"skipped": self.skipped, "in_a_row": self._in_a_row, "statistics": statistics}
        return state | {"buffers": copies} if is_mid_window and copies else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped, self._in_a_row = state["skipped"], state["in_a_row"]
        self._buffers.load(dict(zip(self._statistics, state["statistics"], strict=False)) | state.get("buffers", {}))


class CallbackGuard(NonFiniteGuard):
    """For a callback's network, whose trouble must not end the run or count as the model's."""

    def __init__(self, name: str, network: nn.Module) -> None:
        super().__init__("skip", network)
        self.name = name

    def reject(self, step: int, what: str) -> None:
        self._buffers.restore()
        self.tell_of_skips()

    def restore_unless(self, is_finite: Tensor) -> None:
        """On the device, without a wait."""
        for name, buffer in self._buffers.tensors().items():
            if (before := self._buffers.copies.get(name)) is not None and before.shape == buffer.shape:
                buffer.data.copy_(buffer.where(is_finite, before))

    def tell_of_skips(self) -> None:
        messages.warn_once(f"{self.name} skips updates of its own whose loss or gradient is not finite.")


def running_statistics(network: nn.Module) -> dict[str, Tensor]:
    return {
        name: buffer
        for prefix, layer in network.named_modules()
        if getattr(layer, "track_running_stats", False) and not is_callback_owned(prefix)
        for name, buffer in layer.named_buffers(prefix, recurse=False)
    }
