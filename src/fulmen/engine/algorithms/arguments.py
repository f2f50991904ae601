"""What one micro-batch gave to a `GlobalLoss`, apart from its graph."""

import contextlib
import functools
import inspect
import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only

from fulmen._support.batch import fields_of
from fulmen._support.compare import digest
from fulmen.engine.base import ModuleBase
from fulmen.engine.forward.global_loss import GlobalLoss
from fulmen.engine.forward.phases import code_of

_MOST_MEMBERS = 32  # Of a captured container.
_COMPARED = 4096  # Elements of a captured tensor, which may be a large constant.


class Arguments(NamedTuple):
    """Plain values, so that ranks can exchange them and a checkpoint can hold them."""

    batch_index: int
    size: int | None
    num_items: float
    is_weightless: bool
    names: list[str]  # Of the tensors, for messages.
    tensors: list[Tensor]
    need_gradients: list[bool]
    traits: dict[str, str]  # All that must be the same in every micro-batch, but for scalar tensors.


def tensors_of(loss: GlobalLoss) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(loss._args) if isinstance(leaf, Tensor)]


def call_with(loss: GlobalLoss, tensors: Sequence[Tensor]) -> object:
    """Call the function with other tensors in the places of its own."""
    others = iter(tensors)
    return loss._function(*tree_map_only(Tensor, lambda _: next(others), loss._args))


def loss_with_graph(losses: Sequence[GlobalLoss]) -> Tensor:
    """For trials on one rank: the function's loss on the joined arguments, which all keep their graphs."""
    columns = zip(*map(tensors_of, losses), strict=True)
    returned: Any = call_with(losses[-1], [torch.cat(column) if column[0].ndim else column[-1] for column in columns])
    return returned["loss"] if isinstance(returned, Mapping) else returned


def read_arguments(
    loss: GlobalLoss, batch: object, batch_index: int, size: int | None, num_items: float, is_weightless: bool
) -> Arguments:
    traits, tensors = {"the number of arguments": str(len(loss._args))}, {}
    for path, leaf in tree_flatten_with_path(loss._args)[0]:
        name = f"argument {path[0].idx + 1}{keystr(path[1:])}"  # type: ignore[attr-defined]
        if isinstance(leaf, Tensor):
            tensors[name] = leaf
            traits[name] = f"{leaf.dtype} " + (f"rows of shape {list(leaf.shape[1:])}" if leaf.ndim else "scalar")
        elif isinstance(leaf, np.ndarray):
            raise ValueError(f"GlobalLoss: {name} is a NumPy array, which is not joined. Use torch.as_tensor.")
        else:
            traits[name] = _described(leaf)
    traits |= _captured(loss._function, batch)
    # Copies, since a view would keep a whole activation alive.
    copies, needs = [t.detach().clone() for t in tensors.values()], [t.requires_grad for t in tensors.values()]
    return Arguments(batch_index, size, num_items, is_weightless, list(tensors), copies, needs, traits)


def _captured(function: Any, batch: object) -> dict[str, str]:
    """Only one micro-batch's function runs, so what it has taken from its surroundings must not differ."""
    traits = {}
    code = code_of(function)
    for name, captured in _surroundings(function):
        for path, value in [(name, batch)] if captured is batch else _values_in(captured, name, code):
            traits[f"{path!r}, which the function captures,"] = _described(value)
    where = type(function).__name__ if code is None else f"{code.co_name} of line {code.co_firstlineno}"
    return {"the function": where, **traits}


def _surroundings(function: Any) -> Iterator[tuple[str, object]]:
    while isinstance(function, functools.partial):
        yield from ((f"args[{index}]", value) for index, value in enumerate(function.args))
        yield from function.keywords.items()
        function = function.func
    if not inspect.isfunction(function):
        yield "itself", getattr(function, "__self__", function)
    else:
        code, defaults = function.__code__, function.__defaults__ or ()
        yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not assigned.
                yield name, cell.cell_contents


def _values_in(value: object, path: str, code: CodeType | None) -> Iterator[tuple[str, object]]:
    """Arrays and numbers. Not weights or the model's buffers, nor the numbers in a list, which may be a log."""
    members = fields_of(value)
    if isinstance(value, ModuleBase):
        members = [item for item in value._own_attributes().items() if code and item[0] in code.co_names]
        members = [item for item in members if isinstance(item[1], Tensor)]
    elif isinstance(value, nn.Module):  # Perhaps a criterion that forward has built.
        members = value.named_buffers(recurse=False) if isinstance(value, nn.modules.loss._Loss) else ()
    elif isinstance(value, Tensor | np.ndarray | numbers.Number) and not isinstance(value, nn.Parameter):
        yield path, value
    for key, member in itertools.islice(members, _MOST_MEMBERS):
        if not (isinstance(value, list) and isinstance(member, numbers.Number)):
            yield from _values_in(member, f"{path}.{key}", code)


def _described(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"shape {list(value.shape)} with hash {digest(value.flatten()[:_COMPARED])[:6]}"
    if fields := list(fields_of(value)):
        return f"a {type(value).__name__} with hash {digest([_described(field) for _, field in fields])[:6]}"
    return repr(value) if isinstance(value, str | numbers.Number | None) else f"a {type(value).__name__}"
