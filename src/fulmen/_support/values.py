"""This file turns an attribute's value into something that `weights_only` loads, and back again.

That covers numbers, texts, tensors, NumPy arrays, random generators, and containers, dataclasses and datasets of those.
"""

import copy
import dataclasses
import random
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.inheritance import get_all_subclasses
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from fulmen._support.batch import fields_of
from fulmen._support.compare import digest, is_large, write_mark

ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})
_MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, *_MAPPINGS)}
CONTAINERS = frozenset(_CONTAINERS.values())
_FACTORIES = {kind.__name__: kind for kind in (int, float, *CONTAINERS)}  # Those of a `defaultdict`.
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MOST_BYTES_TO_HASH = 2**24
_MOST_BYTES_INLINE = 1024  # A replay buffer has many small arrays, and a checkpoint has a file for each tensor.

Known = Mapping[str, object]  # Datasets that every start of the program builds alike. Only their names are saved.
_NONE: Known = {}
_Seen = dict[int, tuple[Any, dict[str, Any], int]]  # By id: an object, its description, and a number for it.


class UnsavableError(ValueError):
    """The value is, or holds, an object of another kind."""


def to_saved(value: Any, known: Known = _NONE, seen: _Seen | None = None) -> Any:
    """Describe a value with tensors and plain values. The result shares its tensors with `value`.

    An object that it holds in several places will be one object again. `seen` has those so far, by their ids.
    """
    if type(value) in ATOMS:
        return value
    seen = {} if seen is None else seen
    if id(value) in seen:
        _, first, number = seen[id(value)]
        first["id"] = number
        return {"kind": "same", "value": number}
    saved = _describe(value, known, seen)
    seen[id(value)] = (value, saved, len(seen))  # Holding the value keeps its id from being used again.
    return saved


def _describe(value: Any, known: Known, seen: _Seen) -> dict[str, Any]:
    kind = type(value)
    if kind is Tensor:
        return {"kind": "tensor", "value": value.detach(), "is_on_cpu": value.is_cpu}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and value.dtype.names is None:
        content: Any = value.tobytes()
        if not 0 < len(content) <= _MOST_BYTES_INLINE:
            content = torch.from_numpy(np.frombuffer(content, np.uint8).copy())
        name = "array" if isinstance(value, np.ndarray) else "scalar"
        return {"kind": name, "value": content, "dtype": value.dtype.str, "shape": value.shape}
    if kind in (torch.Size, torch.device, torch.dtype):
        return {"kind": "itself", "value": value}
    if kind is range:
        return {"kind": "range", "value": (value.start, value.stop, value.step)}
    if kind in _GENERATORS:
        return {"kind": "generator", "value": to_saved(_state_of(value)), "type": _GENERATORS.index(kind)}
    if isinstance(value, Dataset) and not isinstance(value, IterableDataset) and hasattr(value, "__dict__"):
        for name, dataset in known.items():
            if dataset is value:
                return {"kind": "known", "value": name}
        return {"kind": "dataset", "value": to_saved(vars(value), known, seen), "type": _name_of(kind)}
    if _is_record(kind) and _type_named(_name_of(kind)) is kind:
        fields = tuple(value) if isinstance(value, tuple) else dict(fields_of(value)) | getattr(value, "__dict__", {})
        return {"kind": "record", "value": to_saved(fields, known, seen), "type": _name_of(kind)}
    if kind not in CONTAINERS:
        raise UnsavableError(kind.__name__)
    items = value.items() if kind in _MAPPINGS else value
    saved: dict[str, Any] = {"kind": kind.__name__}
    saved["value"] = [item if type(item) in ATOMS else to_saved(item, known, seen) for item in items]
    if kind is deque:
        saved["maxlen"] = value.maxlen
    if kind is defaultdict:
        saved["factory"] = getattr(value.default_factory, "__name__", None)
    return saved


def from_saved(
    saved: Any, live: Any, device: torch.device, known: Known = _NONE, made: dict[int, Any] | None = None
) -> Any:
    """Return the value that `to_saved` has described. If it fits into `live`, that is changed in place and returned.

    Something else may hold `live` too. A new tensor goes to `device`, unless it was on the CPU.
    """
    if not isinstance(saved, dict):
        return saved
    made = {} if made is None else made
    if saved["kind"] == "same":
        return made[saved["value"]]
    value = _rebuild(saved, live, device, known, made)
    if "id" in saved:
        made[saved["id"]] = value
    return value


def _rebuild(saved: dict[str, Any], live: Any, device: torch.device, known: Known, made: dict[int, Any]) -> Any:
    kind, value = saved["kind"], saved["value"]
    if kind == "tensor":
        return _tensor_from(value, live, "cpu" if saved["is_on_cpu"] else device)
    if kind in ("array", "scalar"):
        content = value if isinstance(value, bytes) else value.numpy().tobytes()
        array = np.frombuffer(content, saved["dtype"]).reshape(saved["shape"]).copy()
        if kind == "scalar":
            return array[()]
        if type(live) is np.ndarray and (live.shape, live.dtype) == (array.shape, array.dtype) and live.flags.writeable:
            live[...] = array
            return live
        return array
    if kind == "itself":
        return value
    if kind == "range":
        return range(*value)
    if kind == "generator":
        return _generator_from(from_saved(value, None, device), _GENERATORS[saved["type"]], live)
    if kind == "known":
        return known[value]
    if kind == "record":
        return _record_from(from_saved(value, None, device, known, made), saved["type"], live)
    if kind == "dataset":
        return _dataset_from(from_saved(value, None, device, known, made), saved["type"])
    return _container_from(saved, live, device, known, made)


def _dataset_from(attributes: dict[str, Any], type_name: str) -> Dataset[Any]:
    """Make it without calling its `__init__`. Only a class that the program has defined by now can be meant."""
    for kind in get_all_subclasses(Dataset):
        if _name_of(kind) == type_name:
            dataset: Dataset[Any] = object.__new__(kind)
            vars(dataset).update(attributes)
            return dataset
    raise ValueError(f"The checkpoint has a dataset of the class {type_name}. Import that before fit.")


def _is_record(kind: Any) -> bool:
    """Say whether a class is a named tuple or a dataclass."""
    return isinstance(kind, type) and (
        dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    )


def _type_named(name: str) -> Any:
    """Find a class that stands at the top of a module which the program has imported, or inside such a class."""
    outer, _, own_name = name.rpartition(".")
    if outer in sys.modules:
        return vars(sys.modules[outer]).get(own_name)
    holder = _type_named(outer) if outer else None
    return vars(holder).get(own_name) if isinstance(holder, type) else None


def _record_from(fields: Any, type_name: str, live: Any) -> Any:
    if not _is_record(kind := _type_named(type_name)):
        raise ValueError(f"The checkpoint has an object of the class {type_name}. Import that before fit.")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields)
    is_reused = type(live) is kind and not kind.__dataclass_params__.frozen  # Several layers may share a config.
    record = live if is_reused else object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _name_of(kind: type) -> str:
    return f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__qualname__}"


def _tensor_from(value: Tensor, live: Any, device: torch.device | str) -> Tensor:
    if type(live) is not Tensor or live.requires_grad or live.is_inference():
        return value.to(device, copy=True)
    is_dense = live.layout == value.layout == torch.strided
    if is_dense and live.is_contiguous() and (live.shape, live.dtype) == (value.shape, value.dtype):
        return live.copy_(value)
    return value.to(live.device, copy=True)


def _container_from(saved: dict[str, Any], live: Any, device: torch.device, known: Known, made: dict[int, Any]) -> Any:
    """Refill a container. Only the container itself is reused. Its items may have moved to other places in it."""
    kind, items = _CONTAINERS[saved["kind"]], [from_saved(item, None, device, known, made) for item in saved["value"]]
    if kind in (tuple, frozenset):
        return kind(items)
    if type(live) is not kind:
        live = deque(maxlen=saved["maxlen"]) if kind is deque else kind()
        if kind is defaultdict:
            live.default_factory = _FACTORIES.get(saved["factory"])
    live.clear()
    if kind in (list, deque):
        live.extend(items)
    else:
        live.update(dict(items) if kind in _MAPPINGS else items)
    return live


def with_factories_of(fresh: Any, restored: Any) -> Any:
    """Give each `defaultdict` in a restored state the factory that it has in a fresh one. A function is never saved."""
    if type(restored) is defaultdict and isinstance(fresh, defaultdict):
        restored.default_factory = factory = fresh.default_factory
        for item in restored.values():
            if factory and type(item) in _MAPPINGS:
                with_factories_of(factory(), item)
    elif type(restored) in _MAPPINGS and isinstance(fresh, Mapping):
        for key, item in restored.items():
            with_factories_of(fresh.get(key), item)
    elif type(restored) in (list, tuple) and type(fresh) is type(restored):
        for pair in zip(fresh, restored, strict=False):
            with_factories_of(*pair)
    return restored


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.device.type, generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _generator_from(state: Any, kind: type, live: Any) -> Any:
    if kind is torch.Generator:
        return (live if type(live) is kind else torch.Generator(state[0])).set_state(state[1])
    generator: Any
    if kind is np.random.Generator:
        generator = live if type(live) is kind else np.random.Generator(getattr(np.random, state["bit_generator"])())
        generator.bit_generator.state = state
        return generator
    generator = live if type(live) is kind else kind()
    (generator.setstate if kind is random.Random else generator.set_state)(state)
    return generator


def signature(value: Any, *, is_item: bool = False) -> object:
    """Return something that differs once the value has been changed or replaced by another.

    Large tensors, and all inside containers, are told apart by their writes and not by their contents.
    """
    kind = type(value)
    if kind in ATOMS or kind in (range, torch.device):
        return value if value == value else "nan"
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):  # A parameter's values are saved anyway.
        if is_item or is_large(value) or kind is not Tensor or value.is_meta:
            return write_mark(value)
        return value.shape, value.dtype, digest(value)
    if isinstance(value, np.ndarray | np.generic) and value.nbytes <= _MOST_BYTES_TO_HASH and not value.dtype.hasobject:
        return value.shape, digest(value)
    if kind in _GENERATORS:
        return digest(_state_of(value))
    if dataclasses.is_dataclass(kind):
        return signature(dict(fields_of(value)))
    if kind in CONTAINERS or isinstance(value, tuple):
        items = [*value, *value.values()] if kind in _MAPPINGS else value
        return [item if type(item) in ATOMS else signature(item, is_item=True) for item in items]
    return id(value), weakref.ref(value) if kind.__weakrefoffset__ else None  # A new object may get a dead one's id.


def is_counter(value: Any) -> bool:
    """Say whether a value is a number, a small tensor or a generator."""
    return type(value) in (int, float, *_GENERATORS) or (type(value) is Tensor and not is_large(value))


def set_apart(value: Any) -> Any:
    """Return a copy of a container or a generator, which then stays as it is. Anything else is returned itself."""
    if type(value) in _GENERATORS:
        return copy.deepcopy(value)
    if type(value) in _MAPPINGS:
        copied = copy.copy(value)
        for key, item in value.items():
            if type(item) in CONTAINERS:
                copied[key] = set_apart(item)
        return copied
    return copy.copy(value) if type(value) in CONTAINERS else value
