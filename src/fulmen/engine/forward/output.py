"""This file checks the state that forward returns, and splits it into what the engine needs."""

import inspect
import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fulmen._support.batch import detached
from fulmen._support.names import did_you_mean, listing
from fulmen.engine.global_loss.loss import GlobalLoss


class StepOutput(NamedTuple):
    """`StepOutput` holds what forward returned for a batch or a micro-batch."""

    state: dict[str, Any]
    losses: dict[str | None, Tensor]  # By optimizer name; None is the loss for all of them.
    num_items: float
    parts: "tuple[StepOutput, ...]" = ()  # Those of the micro-batches that it was joined from.
    terms: "tuple[StepOutput, ...]" = ()  # Logged in its place, each with its own count: phases, a GlobalLoss.
    global_loss: GlobalLoss | None = None  # `without_graph` drops it.
    items_on_device: Tensor | None = None  # The true count, where reading it would wait for the device.
    phase: str | None = None

    @property
    def weight(self) -> float | Tensor:
        """Its items, on the host or on the device."""
        return self.num_items if self.items_on_device is None else self.items_on_device

    def states(self) -> list[dict[str, Any]]:
        """Return the states that metrics are updated with: one for each micro-batch."""
        if not self.num_items:
            return []
        return [part.state for part in self.parts or (self,)]

    def items_behind(self, optimizer: str) -> float | Tensor:
        """Count the items of the losses that reach this optimizer."""
        if self.parts:
            return sum(part.items_behind(optimizer) for part in self.parts)
        return self.weight if None in self.losses or optimizer in self.losses else 0


def check_signature(forward: object, path: str = "forward") -> None:
    """Refuse a forward that cannot be called with `(self, batch, stage)`."""
    if not callable(forward):
        raise ValueError(f"{path}: expected a callable (self, batch, stage), got {type(forward).__name__}.")
    signature = inspect.signature(getattr(forward, "forward", forward))
    names = list(signature.parameters)
    try:
        signature.bind(None, None, None)
        fits = names[1:2] != ["stage"] and names[2:3] != ["batch_idx"]
    except TypeError:
        fits = False
    if not fits:
        raise ValueError(
            f"{path}: must take (self, batch, stage), but takes ({', '.join(names)}). "
            "A network goes under a keyword of its own, such as net=..., and forward calls self.net."
        )


def read_output(returned: object, size: int | None, *, optimizers: Collection[str] | None) -> StepOutput:
    """Check and split what forward has returned.

    `optimizers` are the names that a loss may have. With None, no loss is needed and any name will do.
    """
    if not isinstance(returned, dict | Mapping):
        raise ValueError(f"forward returned {type(returned).__name__}. Return a dict: {{'loss': loss}}.")
    state = dict(returned)
    if optimizers and "loss" not in state:
        near = [key for key in state if did_you_mean("loss", [str(key)])]
        hint = f" Is {near[0]!r} meant to be it?" if near else " To train nothing, pass optim=None."
        raise ValueError(f"forward returned no 'loss' in stage 'fit', only: {listing(state)}.{hint}")
    loss = state.get("loss")
    if isinstance(loss, GlobalLoss):
        _check_log(state.get("log", {}))
        return StepOutput(state | {"loss": None}, {}, _count_items(state.get("num_items"), size), global_loss=loss)
    if isinstance(loss, Tensor) or not isinstance(loss, Mapping):
        losses: dict[str | None, Tensor] = {} if loss is None else {None: _scalar(loss, "loss")}
    else:
        _check_loss_names(loss, optimizers)
        losses = {name: _scalar(value, f"loss.{name}") for name, value in loss.items() if value is not None}
    if "log" in state:
        _check_log(state["log"])
    return StepOutput(state, losses, _count_items(state.get("num_items"), size))


def _check_loss_names(names: Collection[str], optimizers: Collection[str] | None) -> None:
    for name in names:
        if optimizers and name not in optimizers:
            raise ValueError(
                f"loss.{name}: no optimizer has this name.{did_you_mean(name, optimizers)} Optimizers: "
                f"{listing(optimizers)}. To record the parts of one loss, return them under 'log'."
            )


def without_graph(output: StepOutput) -> StepOutput:
    state = {key: detached(value) for key, value in output.state.items()}
    losses = {name: loss.detach() for name, loss in output.losses.items()}
    return StepOutput(state, losses, output.num_items, items_on_device=output.items_on_device, phase=output.phase)


def with_result(output: StepOutput, result: StepOutput) -> StepOutput:
    """Add to a batch's output what the function of its GlobalLoss has returned."""
    state = output.state | {"loss": result.state["loss"]}
    if "log" in result.state:
        state["log"] = {**state.get("log", {}), **result.state["log"]}
    return output._replace(state=state, losses=result.losses, terms=(output, result))


def _scalar(loss: object, path: str) -> Tensor:
    if isinstance(loss, GlobalLoss):
        raise ValueError(
            f"{path}: a GlobalLoss must be forward's whole loss. For one optimizer's alone, use phases: "
            "forward={name: function}."
        )
    if not isinstance(loss, Tensor):
        raise ValueError(f"{path}: expected a scalar tensor, got {type(loss).__name__}. Leave out any .item().")
    if loss.ndim == 0:
        return loss
    if loss.numel() != 1:
        raise ValueError(f"{path}: must be a scalar, but has shape {list(loss.shape)}. Take its .mean().")
    return loss.reshape(())


def _check_log(log: object) -> None:
    if not isinstance(log, Mapping):
        raise ValueError(f"log: expected a dict of names and scalars, got {type(log).__name__}.")
    for name, value in log.items():
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real | None)):
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"log.{name}: expected a scalar, got {found}.")


def _count_items(given: object, size: int | None) -> float:
    if given is None:
        return 1 if size is None else size
    # A tensor's value is needed now: a batch with no items must not reach backward.
    count = given.item() if isinstance(given, Tensor) and given.numel() == 1 else given
    if not isinstance(count, numbers.Real) or not 0 <= float(count) < math.inf:
        raise ValueError(f"num_items: expected one number, 0 or more; got {given!r}.")
    return count if isinstance(count, int) else float(count)
