"""`Rollouts` is training data that the model makes itself, one round after another."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.utils.data import Dataset, IterableDataset

from fulmen._support import config, secrets, values
from fulmen._support.host_keys import drop_host_specific_keys
from fulmen.data.collectors import collector_of
from fulmen.data.columns import own_columns
from fulmen.data.datasets import refuse_columns

NEEDS_A_RUN = (
    "Rollouts need the module that is training. Give them to fulmen.DataModule as its train, and that to fulmen.fit, "
    "or to any Trainer with a fulmen.Module."
)


class Rollouts(IterableDataset):
    """Rollouts are training data for `DataModule` that the module makes with its current weights.

    Each round's samples are trained on `reuse` times, and only then is the next round collected. A checkpoint holds
    the round's samples, and the collector's `state_dict` if it has one, so a run resumes exactly in mid-round. The
    collector is the object that `collect` is or is a method of. Of a function, it is those that it uses by name. Keep
    all that lasts from round to round in that state: `fulmen.check` tests it.

    Args:
        collect: A function or an object that is called with `(module, number)` for round 0, 1, 2 and so on, and returns
            a sequence of samples. It runs without gradients, on each rank, seeded from the round and the rank. It may
            call `module.log`. The module is in train mode, and gets that back if `collect` calls `eval`.
        reuse: How often each sample is trained on.

    Example:
        def collect(module, number):
            prompts = torch.randn(64, 8)
            return [{"prompt": prompt, "answer": module.net(prompt).argmax()} for prompt in prompts]

        data = fulmen.DataModule(fulmen.Rollouts(collect, reuse=2), batch_size=8)
        fulmen.fit(module, data, max_steps=1000)
    """

    def __init__(self, collect: Callable[[Any, int], Iterable[Any]], reuse: int = 1) -> None:
        if not callable(collect):
            raise ValueError(f"Rollouts.collect: expected a function (module, number), got {type(collect).__name__}.")
        signature = inspect.signature(collect.forward if isinstance(collect, nn.Module) else collect)
        try:
            signature.bind(None, 0)
        except TypeError:
            raise ValueError(
                f"Rollouts.collect: must take (module, number), but takes {signature}. For a method of the module, "
                "pass it unbound, as in Rollouts(MyModule.collect)."
            ) from None
        self.collect, self.reuse = collect, config.whole_number(reuse, "Rollouts.reuse")
        if self.collector is not None and not hasattr(self.collector, "load_state_dict"):
            raise ValueError(
                f"Rollouts.collect: {type(self.collector).__name__} has state_dict and no load_state_dict."
            )

    @property
    def collector(self) -> Any:
        """The object whose `state_dict` checkpoints hold, or None."""
        return collector_of(self.collect)

    def describe(self) -> str:
        """Return the settings that can be seen without collecting, for the run's recipe."""
        bound = self.collect.keywords if isinstance(self.collect, functools.partial) else {}
        given = {name: value for name, value in bound.items() if isinstance(value, int | float | str)}
        settings = secrets.left_out(drop_host_specific_keys(given))
        return f"Rollouts(reuse={self.reuse}{''.join(f', {name}={value}' for name, value in settings.items())})"

    def samples_in(self, returned: Any, number: int) -> Any:
        """Return what `collect` has returned as a list, unless it is a dataset of whole tensors."""
        if own_columns(returned):
            return returned
        if isinstance(returned, Dataset) and not isinstance(returned, IterableDataset):
            return [returned[index] for index in range(len(returned))]  # type: ignore[arg-type]
        if not isinstance(returned, Iterable) or isinstance(returned, Mapping | str | bytes):
            raise ValueError(
                f"Rollouts: collect returned {type(returned).__name__} in round {number}. Return a list of samples. "
                "For tensors with one row for each sample, return torch.utils.data.StackDataset(**tensors)."
            )
        refuse_columns(returned, "Rollouts")
        return list(returned)

    def __iter__(self) -> Iterator[Any]:
        raise ValueError(NEEDS_A_RUN)


def savable(value: Any, what: str, fix: str) -> Any:
    """Return a value as a checkpoint holds it, or say what in it cannot be saved."""
    try:
        return values.to_saved(value)
    except values.UnsavableError as error:
        raise ValueError(
            f"Rollouts: {what} holds an object of the class {error}, which a checkpoint cannot. It takes numbers, "
            f"texts, tensors, NumPy arrays, random generators, and lists, dicts, deques and dataclasses of those. {fix}"
        ) from None
