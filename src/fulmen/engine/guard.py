"""What happens to an update that is not finite."""

import torch
from torch import Tensor, nn

from fulmen._support import messages
from fulmen.checkpoint.weights import is_callback_owned

POLICIES = ("skip", "raise", "ignore")
MOST_SKIPS_IN_A_ROW = 25


class Guard:
    def __init__(self, policy: str, network: nn.Module, label: str = "The update") -> None:
        self.policy = policy
        self.label = label
        self.skipped = 0
        self.skipped_in_a_row = 0
        self._statistics = running_statistics(network) if policy == "skip" else []
        self._before = [buffer.clone() for buffer in self._statistics]

    def remember_statistics(self) -> None:
        """Called before an update's first batch."""
        if self._statistics:
            torch._foreach_copy_(self._before, self._statistics)

    def accept(self) -> None:
        self.skipped_in_a_row = 0

    def reject(self, step: int, what: str) -> None:
        problem = f"{self.label} at step {step} has a {what} that is not finite"
        if self.policy == "raise":
            raise FloatingPointError(f"{problem}. With on_nonfinite='skip', such updates are dropped.")
        if self._statistics:
            torch._foreach_copy_(self._statistics, self._before)
        self.skipped += 1
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"{problem}, and that makes {self.skipped_in_a_row} in a row. Look at the data and the rate; "
                "Trainer(detect_anomaly=True) finds the operation."
            )
        messages.warn(f"{problem}, so it is skipped ({self.skipped} so far).")

    def state_dict(self) -> dict:
        return {"skipped": self.skipped, "in_a_row": self.skipped_in_a_row, "statistics": self._before}

    def load_state_dict(self, state: dict) -> None:
        self.skipped, self.skipped_in_a_row = state["skipped"], state["in_a_row"]
        if len(state["statistics"]) == len(self._before):
            for mine, saved in zip(self._before, state["statistics"], strict=True):
                mine.copy_(saved)


def running_statistics(network: nn.Module) -> list[Tensor]:
    return [
        buffer
        for name, module in network.named_modules()
        if getattr(module, "track_running_stats", False) and not is_callback_owned(name)
        for buffer in module.buffers(recurse=False)
    ]
