"""This file holds the result of finishing a window, as callbacks see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from torch import Tensor

from fulmen.engine.logging.means import Term, total_of


class Moment(NamedTuple):
    """`Moment` says where in the run an update stands."""

    step: int  # `global_step` before it.
    seed: int  # For its optimizers and hooks. It is the same on all ranks.
    ends_epoch: bool
    is_logging_step: bool
    number: int = 0  # The updates before it.


@dataclass(frozen=True)
class Update:
    """`Update` describes one update, which is one rise of `global_step`. Callbacks get it in their update hooks.

    Every value is the same on all ranks, and reading one is no collective.

    Attributes:
        step: `global_step` before it.
        status: "applied", "skipped", or "overflow" for an fp16 gradient that was too large.
        optimizers: The names of those that step, or would have.
        num_items: How many items `loss` is the mean of, over all ranks.
        ends_epoch: Whether it is its epoch's last.

    Example:
        ```python
        class PrintLoss(fulmen.callbacks.Callback):
            def on_after_update(self, context, update):
                print(update.step, update.status, update.loss, update.grad_norms)
        ```
    """

    step: int
    status: Literal["applied", "skipped", "overflow"]
    optimizers: tuple[str, ...]
    num_items: float
    ends_epoch: bool
    # A tensor in these two stays on its device until it is read.
    _losses: Mapping[str | None, Sequence[Term]] = field(repr=False)
    _norms: Mapping[str, tuple[float | Tensor, float | Tensor]] = field(repr=False)  # Each with its divisor.
    _reasons: list[str] | None = field(default=None, repr=False)  # None: it is too late to skip.
    _stepped: tuple[str, ...] | None = field(default=None, repr=False)

    @property
    def stepped(self) -> tuple[str, ...]:
        """The optimizers that have stepped. With phases, earlier ones may have although a later one was dropped."""
        if self._stepped is not None:
            return self._stepped
        return self.optimizers if self.status == "applied" and self._reasons is None else ()

    @property
    def loss(self) -> float | dict[str, float] | None:
        """The weighted mean loss since the last update: a dict by optimizer for named losses, or None without any."""
        means = {name: total_of(terms).mean for name, terms in self._losses.items()}
        return means.get(None) if means.keys() <= {None} else {str(name): mean for name, mean in means.items()}

    @property
    def grad_norms(self) -> dict[str, float]:
        """The norm of each optimizer's mean gradient, unscaled and before clipping."""
        return {name: float(norm) / float(divisor) for name, (norm, divisor) in self._norms.items()}

    def skip(self, reason: str) -> None:
        """Drop this update on all ranks: no optimizer, schedule or average moves, and buffers are put back.

        Args:
            reason: Shown in the run's message about it.

        Example:
            ```python
            def on_before_update(self, context, update):
                if max(update.grad_norms.values()) > 100:
                    update.skip("the gradient is too large")
            ```
        """
        if self._reasons is None:
            raise RuntimeError("update.skip: this update is over. Call it in on_before_update.")
        self._reasons.append(str(reason))


def joined(phases: Sequence[Update]) -> Update:
    """Make one update of the phases that ran. Only the last can have been dropped."""
    return replace(
        phases[-1],
        optimizers=tuple(name for phase in phases for name in phase.optimizers),
        num_items=max(phase.num_items for phase in phases),
        _losses={name: loss for phase in phases for name, loss in phase._losses.items()},
        _norms={name: norm for phase in phases for name, norm in phase._norms.items()},
        _stepped=tuple(name for phase in phases for name in phase.stepped),
    )
