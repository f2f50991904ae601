"""This file counts the items that a loss is the mean of, when forward does not return `num_items`."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn

from fulmen._support.batch import has_doubtful_size
from fulmen.engine.counting.calls import Call, CallWatcher, Count, is_compiled, items_in_graph
from fulmen.engine.forward.splitter import Splitter

# A loss that is itself a cross-entropy always has that call's count. A rule says what any other loss has:
#   "rows": the batch's samples.
#   "cross-entropies": the mean count of those that forward has taken. The loss is a multiple of one, or has a
#       small term beside them.
#   "call": the count of the call whose result it is.
#   "losses": the sum of the counts of all of torch's loss functions that forward has called.
Rule = Literal["rows", "cross-entropies", "call", "losses"]
_FORWARDS_TO_WATCH = 8
_SMALL_TERM = 0.25  # As a share of the loss.


def count_by(rule: Rule, loss: Tensor, calls: Sequence[Call]) -> Count | None:
    """Return the loss's items, or None if they are the batch's samples."""
    own = next((call for call in calls if call.result is loss), None)
    if own and (own.kind == "cross-entropy" or rule == "call"):
        return own.items()
    if rule == "cross-entropies" and (counts := [call.items() for call in calls if call.kind == "cross-entropy"]):
        return counts[0] if len(counts) == 1 else sum(counts) / len(counts)
    if rule == "losses" and (counts := [call.items() for call in calls if call.kind != "mean"]):
        return sum(counts)
    return items_in_graph(loss)


def rule_for(loss: Tensor, calls: Sequence[Call], *, has_doubtful_rows: bool) -> Rule | None:
    """Choose a rule from one forward, or return None if that cannot tell. This may wait for the device."""
    entropies = [call for call in calls if call.kind == "cross-entropy"]
    if entropies and not any(call.result is loss for call in entropies):
        if any(_is_made_of(loss, call.result) for call in entropies):
            return "cross-entropies"
        if not math.isfinite(value := float(loss.detach())):
            return None
        terms = [float(call.result.detach()) for call in entropies]
        if any(abs(value - term) <= _SMALL_TERM * abs(value) for term in (*terms, sum(terms))):
            return "cross-entropies"
    return "call" if has_doubtful_rows and any(call.result is loss for call in calls) else "rows"


def _is_made_of(loss: Tensor, term: Tensor) -> bool:
    """Say whether the loss's whole gradient goes through this term, as that of a multiple does."""
    node: Any = loss.grad_fn
    while node is not None and node is not term.grad_fn:
        following = [one for one, _ in node.next_functions if one is not None]
        node = following[0] if len(following) == 1 else None
    return node is not None


@dataclasses.dataclass
class Finding:
    """`Finding` holds what is known of one phase's loss."""

    rule: Rule | None = None
    forwards: int = 0  # How many have been watched, up to `_FORWARDS_TO_WATCH`.
    needs_watcher: bool = False  # Whether its count shows nowhere else.


class ItemCounter:
    """`ItemCounter` serves one stage.

    It watches the first forwards, and later ones only if their count cannot be had otherwise.
    """

    def __init__(self, module: nn.Module, splitter: Splitter, of_training: "ItemCounter | None") -> None:
        """An evaluation follows the rules `of_training`, as far as that has any."""
        self._module, self._splitter, self._of_training = module, splitter, of_training
        self.findings: dict[str | None, Finding] = {}
        self.keeps_on_device = True  # Whether a count may stay a tensor, so that nobody waits for it.
        self.may_wait = True  # Whether the update waits for the device anyway, or cannot do without the count.
        self._is_compiled: bool | None = None
        self._watcher: CallWatcher | None = None  # That of the latest forward.
        self._rule: Rule | None = None  # The same.

    def watching(self, phase: str | None) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a forward. Compiled code always gets a watcher, or it would be compiled twice."""
        finding = self.findings.get(phase) or self.findings.setdefault(phase, Finding())
        if self._is_compiled is None:
            self._is_compiled = is_compiled(self._module)
        trained = self._of_training and self._of_training.findings.get(phase)
        self._rule = (trained and trained.rule) or finding.rule
        is_needed = finding.needs_watcher or self._rule not in (None, "rows") or self._is_compiled
        self._watcher = CallWatcher() if is_needed or finding.forwards < _FORWARDS_TO_WATCH else None
        return self._watcher or contextlib.nullcontext()

    def count(self, phase: str | None, losses: Sequence[Tensor] | None, data: Any) -> Count | None:
        """Return the items behind the latest forward's losses, or None if they are the batch's size.

        `losses` is None if forward has counted them itself.
        """
        calls, finding = self._watcher.calls if self._watcher else (), self.findings[phase]
        if self._watcher:
            self._is_compiled = self._is_compiled or self._watcher.has_compiled()
            self._watcher, finding.forwards = None, min(finding.forwards + 1, _FORWARDS_TO_WATCH)
            finding.needs_watcher |= losses is not None and _is_hidden(losses, calls)
        if not losses or len(losses) > 1:  # Named losses have one count, and it need not be any one's own.
            return self._samples_of(data) if losses else None
        if self._rule is None:
            finding.rule = self._rule = rule_for(losses[0], calls, has_doubtful_rows=self.has_doubtful_rows(data))
        count = count_by(self._rule or "rows", losses[0], calls)
        if isinstance(count, Tensor) and not self.may_wait:
            count = None
        if count is None:
            return self._samples_of(data)
        return count.item() if isinstance(count, Tensor) and not self.keeps_on_device else count

    def count_logged(self, name: str, value: object) -> Count | None:
        """Return the items behind a value that the running forward logs, or None if they are the batch's size."""
        if not isinstance(value, Tensor):
            return None
        calls, rule = list(self._watcher.calls) if self._watcher else [], self._rule
        if calls and "loss" in name and not value.ndim:
            rule = rule or rule_for(value, calls, has_doubtful_rows=False)
            return count_by(rule or "rows", value, calls)
        return count_by("rows", value, calls)

    def has_doubtful_rows(self, data: Any) -> bool:
        return self._splitter.is_time_major or has_doubtful_size(data, self._splitter.has_several_loaders)

    def _samples_of(self, data: Any) -> int | None:
        return self._splitter.columns_of(data) if self._splitter.is_time_major else None

    def state_dict(self) -> dict[str | None, dict[str, Any]]:
        return {phase: dict(vars(finding)) for phase, finding in self.findings.items()}

    def load_state_dict(self, state: dict[str | None, dict[str, Any]]) -> None:
        self.findings = {phase: Finding(**saved) for phase, saved in state.items()}


def _is_hidden(losses: Sequence[Tensor], calls: Sequence[Call]) -> bool:
    """Say whether a cross-entropy may count that autograd does not show: it is smoothed, compiled or has no graph."""
    entropies = [call.result for call in calls if call.kind == "cross-entropy"]
    if not losses:  # A plain module's evaluation step may log any of them.
        return any(one.grad_fn is None for one in entropies)
    return any(one is losses[0] and items_in_graph(one) is None for one in entropies)
