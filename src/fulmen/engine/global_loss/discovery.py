"""This file finds out which phases return a `GlobalLoss`.

Only a first loss tells, and each rank gets that in its own time.
"""

from collections.abc import Iterable

from fulmen._support.ranks import Ranks
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.global_loss.whole_batch import require_switch_on_all
from fulmen.engine.window import Window


class Discovery:
    """`Discovery` finds the phases that return a `GlobalLoss`, and brings the ranks to agree on them.

    The ranks ask each other once in each window, until one of them has had a loss in that phase.
    """

    def __init__(self, phases: Iterable[str | None], global_phases: set[str | None], ranks: Ranks) -> None:
        """It adds what it finds to `global_phases`."""
        self._global_phases, self._ranks = global_phases, ranks
        self._undecided = set(phases)  # No rank is known to have had a loss in these.
        self._with_loss: set[str | None] = set()  # This rank has had one in these.
        self._asked: tuple[int, str | None] | None = None  # The latest step and phase in which the ranks have asked.
        self._has_switched = False

    def may_be_global(self, phase: str | None) -> bool:
        """Say whether the phase has a `GlobalLoss`, or could still turn out to have one."""
        return phase in self._global_phases or (phase in self._undecided and phase not in self._with_loss)

    def note(self, phase: str | None, output: StepOutput) -> bool:
        """Look at a micro-batch's output, and say whether it has this rank's first loss of the phase."""
        if output.global_loss is not None:
            self._has_switched |= phase not in self._undecided and phase not in self._global_phases
            self._global_phases.add(phase)
        elif not output.losses:
            return False
        is_first = phase not in self._with_loss
        self._with_loss.add(phase)
        return is_first

    def agree(self, window: Window, phase: str | None) -> bool:
        """Say whether the phase has a `GlobalLoss`. All ranks must call this in each window, once or more."""
        if phase in self._undecided and self._asked != (window.step, phase):
            self._asked = (window.step, phase)
            everyone = self._ranks.exchange((phase in self._with_loss, phase in self._global_phases))
            if any(has_loss for has_loss, _ in everyone):
                self._undecided.discard(phase)
            if any(is_global for _, is_global in everyone):
                self._global_phases.add(phase)
        return phase in self._global_phases

    def check_switch(self, step: int) -> None:
        """Raise if this rank has switched from ordinary losses to a `GlobalLoss`, and the others have not."""
        if self._has_switched:
            self._has_switched = False
            require_switch_on_all(self._ranks, f"at step {step}")
