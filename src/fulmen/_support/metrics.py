"""This file reads the `metrics` config: torchmetrics by stage and name, updated from the state."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from fulmen._support import messages
from fulmen._support.metric_states import count_updates, over_ranks
from fulmen._support.names import did_you_mean, listing, unknown
from fulmen._support.ranks import Ranks

STAGES = ("fit", "validate", "test", "predict")
PREFIXES = {"fit": "train", "validate": "val", "test": "test"}


class StageMetrics(nn.Module):
    """`StageMetrics` holds one stage's metrics by name.

    It is no `ModuleDict`, which refuses names such as "f1.macro" or "type".
    """

    def __init__(self, path: str = "metrics") -> None:
        super().__init__()
        self.path = path
        self.members = nn.ModuleList()
        self.inputs: dict[str, tuple[str, ...]] = {}  # The keys of the state that each is updated with.
        self._counts: dict[str, int] = {}
        self._updated_by_forward: set[str] = set()

    def add(self, name: str, metric: Metric, inputs: tuple[str, ...] = ("preds", "target")) -> None:
        if name in self.inputs:
            raise ValueError(f"{self.path}: two metrics are called {name!r}. Name them in a dict.")
        self.members.append(metric)
        self.inputs[name] = inputs

    def items(self) -> Iterator[tuple[str, Metric]]:
        return zip(self.inputs, self.values(), strict=True)

    def keys(self) -> list[str]:
        return list(self.inputs)

    def values(self) -> list[Metric]:
        return list(self.members)  # type: ignore[arg-type]

    def __getitem__(self, name: str) -> Metric:
        for known, metric in self.items():
            if known == name:
                return metric
        raise KeyError(f"{self.path} has no {name!r}.{did_you_mean(name, self.inputs)} It has: {listing(self.inputs)}.")

    def __iter__(self) -> Iterator[str]:
        return iter(self.inputs)

    def __len__(self) -> int:
        return len(self.inputs)

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Update all of them, as a `MetricCollection` would."""
        for metric in self.values():
            metric.update(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {name: metric(*args, **kwargs) for name, metric in self.items()}

    def compute(self) -> dict[str, Any]:
        return {name: metric.compute() for name, metric in self.items()}

    def reset(self) -> None:
        for _, metric in self.items():
            metric.reset()

    def input_keys(self) -> set[str]:
        return {key for keys in self.inputs.values() for key in keys}

    def note_counts(self) -> None:
        """Note each metric's count of updates before forward, to see afterwards which ones it has updated itself."""
        self._counts = {name: count_updates(metric) for name, metric in self.items()}

    def update_from(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Update the metrics with the states of a batch's micro-batches, but not those that forward updates itself."""
        for name, metric in self.items():
            if count_updates(metric) != self._counts.get(name, 0):
                self._updated_by_forward.add(name)
            if name in self._updated_by_forward:
                continue
            for state in states:
                self._update_one(name, metric, state)

    def _update_one(self, name: str, metric: Metric, state: Mapping[str, Any]) -> None:
        keys = self.inputs[name]
        if missing := [key for key in keys if key not in state]:
            raise ValueError(
                f"{self.path}.{name}: needs {missing[0]!r} from forward, which returned: {listing(state)}. "
                "Return it (None passes over a batch), or name other keys: (metric, 'key_a', 'key_b')."
            )
        if all(state[key] is not None for key in keys):
            with _in_32_bits(metric):
                metric.update(*(apply_to_collection(state[key], Tensor, _widened) for key in keys))

    def updated(self) -> set[str]:
        """Return the names of the metrics that have had an update."""
        return {name for name, metric in self.items() if count_updates(metric)}

    def scalars(self, names: set[str], prefix: str, ranks: Ranks) -> dict[str, float]:
        """Compute the named metrics over all ranks. A dict or a vector gives one value per key or element."""
        values: dict[str, float] = {}
        for name, metric in self.items():
            if name in names:
                with over_ranks(metric, ranks), _in_32_bits(metric):
                    _flatten(f"{prefix}_{name}", metric.compute(), values)
        return values


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


@contextlib.contextmanager
def _in_32_bits(metric: Metric) -> Iterator[None]:
    """Turn autocast and a 16-bit default dtype off inside this context, and undo a `BootStrapper`'s draws after it."""
    with contextlib.ExitStack() as stack:
        if torch.is_autocast_enabled(metric.device.type):
            stack.enter_context(torch.autocast(metric.device.type, enabled=False))
        if (default := torch.get_default_dtype()).itemsize < 4:
            torch.set_default_dtype(torch.float32)
            stack.callback(torch.set_default_dtype, default)
        if hasattr(metric, "num_bootstraps"):
            stack.enter_context(torch.random.fork_rng([]))
        yield


def _flatten(name: str, result: object, values: dict[str, float]) -> None:
    """Add a metric's result to `values`, as one number for each of its keys or elements."""
    if isinstance(result, Mapping):
        for key, item in result.items():
            _flatten(f"{name}_{key}", item, values)
    elif isinstance(result, int | float) or (isinstance(result, Tensor) and result.numel() == 1):
        values[name] = float(result)
    elif isinstance(result, list | tuple) and all(isinstance(item, Tensor) and not item.ndim for item in result):
        values.update({f"{name}_{index}": float(value) for index, value in enumerate(result)})
    elif isinstance(result, Tensor) and result.ndim == 1:
        values.update({f"{name}_{index}": float(value) for index, value in enumerate(result.tolist())})
    else:
        _say_not_logged(name)


@functools.cache
def _say_not_logged(name: str) -> None:
    messages.info(f"{name} is no scalar or vector, so it is not logged. Read it from self.metrics.")


class Metrics(nn.ModuleDict):
    """`Metrics` holds every stage's metrics. "train" is another name for "fit"."""

    def __getitem__(self, stage: str) -> StageMetrics:
        return super().__getitem__("fit" if stage == "train" else stage)  # type: ignore[return-value]

    def __contains__(self, stage: str) -> bool:
        return super().__contains__("fit" if stage == "train" else stage)

    def of(self, stage: str) -> StageMetrics | None:
        return self._modules.get(stage)  # type: ignore[return-value]


def parse_metrics(given: object, path: str = "metrics") -> Metrics:
    """Check the `metrics` config, and sort its metrics by stage and name."""
    if given is None:
        return Metrics()
    if not isinstance(given, Mapping | nn.ModuleDict) or isinstance(given, MetricCollection):
        raise ValueError(f"{path}: expected a dict by stage, such as {{'validate': {{'acc': metric}}}}.")
    parsed, seen = Metrics(), set[int]()
    for key, value in given.items():
        stage = "fit" if key == "train" else key
        if stage not in STAGES:
            raise unknown(f"{path}.{key}", "stage", "validate" if key == "val" else key, (*STAGES, "train"))
        if stage in parsed:
            raise ValueError(f"{path}: 'fit' and 'train' are the same stage. Keep one.")
        parsed[stage] = StageMetrics(f"{path}.{key}")
        _add(parsed[stage], None, value, seen)
    return parsed


def _add(stage: StageMetrics, name: str | None, value: object, seen: set[int], inputs: tuple[str, ...] = ()) -> None:
    """Add a metric to a stage, or all those in a list or a dict. `seen` has the ids of those added so far."""
    if isinstance(value, Metric):
        # One object in two places would mix their counts.
        metric = copy.deepcopy(value) if id(value) in seen else value
        seen.add(id(value))
        stage.add(name or type(value).__name__, metric, inputs or ("preds", "target"))
    elif isinstance(value, list | tuple) and len(value) > 1 and all(isinstance(key, str) for key in value[1:]):
        _add(stage, name, value[0], seen, tuple(value[1:]))
    elif isinstance(value, list | tuple | nn.ModuleList):
        for item in value:
            _add(stage, name and f"{name}_{type(item).__name__}", item, seen, inputs)
    elif isinstance(value, Mapping | nn.ModuleDict):
        for key, item in value.items():
            if isinstance(value, MetricCollection):
                item = copy.deepcopy(item)  # A collection's members may share their state.
            _add(stage, f"{name}_{key}" if name else str(key), item, seen, inputs)
    else:
        raise ValueError(
            f"{stage.path}{f'.{name}' if name else ''}: expected a torchmetrics Metric object, got {value!r}. "
            "A value that you compute yourself goes under 'log' in what forward returns."
        )
