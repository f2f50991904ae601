"""This file holds what one micro-batch gave to a `GlobalLoss`, apart from its graph."""

import contextlib
import functools
import inspect
import itertools
import numbers
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only

from fulmen._support.batch import fields_of
from fulmen._support.compare import digest, write_mark
from fulmen.engine.attributes import own_attributes
from fulmen.engine.batch import MicroBatch
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.global_loss.loss import GlobalLoss

_MOST_MEMBERS = 32  # How many members of a captured container are compared.
_MOST_ELEMENTS = 4096  # How many elements of a captured tensor are compared. It may be a large constant.


class Arguments(NamedTuple):
    """`Arguments` holds what one micro-batch gave to its `GlobalLoss`, as plain values that the ranks can exchange."""

    pass_number: int
    size: int | None
    num_items: float
    is_weightless: bool
    names: list[str]  # Of the tensors, for messages.
    tensors: list[Tensor]
    need_gradients: list[bool]
    is_kept: list[bool]  # Whether each tensor is one of the module's parameters or buffers.
    is_repeated: list[bool]  # Whether each is the very tensor that the micro-batch before had.
    traits: dict[str, str]  # All that must be the same in every micro-batch, but for scalar tensors.
    attributes: dict[str, str]  # The module's tensor attributes, which must be the same if the function reads them.


def tensors_of(loss: GlobalLoss) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(loss._args) if isinstance(leaf, Tensor)]


def call_with(loss: GlobalLoss, tensors: Sequence[Tensor]) -> object:
    """Call the function with other tensors in the places of its own."""
    others = iter(tensors)
    return loss._function(*tree_map_only(Tensor, lambda _: next(others), loss._args))


def loss_with_graph(losses: Sequence[GlobalLoss]) -> Tensor:
    """Return the function's loss on the joined arguments, which all keep their graphs. Trials on one rank use it."""
    columns = zip(*map(tensors_of, losses), strict=True)
    returned: Any = call_with(losses[-1], [torch.cat(column) if column[0].ndim else column[-1] for column in columns])
    return returned["loss"] if isinstance(returned, Mapping) else returned


def losses_of(output: StepOutput) -> list[Tensor]:
    """Return a trial's losses with their graphs. A `GlobalLoss` is taken of this output's samples alone."""
    return [loss_with_graph([output.global_loss])] if output.global_loss else list(output.losses.values())


def may_compare(module: LightningModule) -> bool:
    """Say whether to compare values now. An accelerator does at steps 0, 1, 2, 4 and so on, as the host must wait."""
    return module.device.type == "cpu" or module.global_step.bit_count() < 2


class ArgumentReader:
    """`ArgumentReader` takes a micro-batch's `GlobalLoss` apart, and describes all that must be alike in each."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._known: dict[str, tuple[Tensor, object, str]] = {}  # Each tensor attribute, its mark and its text.
        self._earlier: dict[str, weakref.ref[Tensor]] = {}  # The previous micro-batch's arguments.
        self.constants: dict[tuple[str, ...], set[int]] = {}  # Which arguments were last found to be passed once.

    def read(self, micro_batch: MicroBatch, data: object, output: StepOutput) -> Arguments:
        """Copy the arguments of the output's `GlobalLoss`. `data` is the batch that forward was given."""
        loss = output.global_loss
        assert loss is not None
        traits, tensors = {"the number of arguments": str(len(loss._args))}, {}
        for path, leaf in tree_flatten_with_path(loss._args)[0]:
            name = f"argument {path[0].idx + 1}{keystr(path[1:])}"  # type: ignore[attr-defined]
            if isinstance(leaf, Tensor):
                tensors[name] = leaf
                traits[name] = f"{leaf.dtype} " + (f"rows of shape {list(leaf.shape[1:])}" if leaf.ndim else "scalar")
            elif isinstance(leaf, np.ndarray):
                raise ValueError(f"GlobalLoss: {name} is a NumPy array, which is not joined. Use torch.as_tensor.")
            else:
                traits[name] = _description_of(leaf)
        earlier, self._earlier = self._earlier, {name: weakref.ref(tensor) for name, tensor in tensors.items()}
        kept = self._kept_memory()
        return Arguments(
            micro_batch.source.number,
            micro_batch.size,
            output.num_items,
            not micro_batch.weight,
            list(tensors),
            [tensor.detach().clone() for tensor in tensors.values()],  # A view would keep a whole activation alive.
            [tensor.requires_grad for tensor in tensors.values()],
            [(tensor.data_ptr(), tensor.numel()) in kept for tensor in tensors.values()],
            [name in earlier and earlier[name]() is tensor for name, tensor in tensors.items()],
            traits | _captured(loss._function, data),
            self._attributes() if may_compare(self._module) else {},
        )

    def _kept_memory(self) -> set[tuple[int, int]]:
        tensors = itertools.chain(self._module.parameters(), self._module.buffers())
        return {
            (one.data_ptr(), one.numel()) for one in tensors if type(one.data) is Tensor and one.layout == torch.strided
        }

    def _attributes(self) -> dict[str, str]:
        """Describe the module's tensor attributes. Only those that have been written to since are read again."""
        found = {name: one for name, one in own_attributes(self._module).items() if isinstance(one, Tensor)}
        for name, tensor in found.items():
            if name not in self._known or self._known[name][1] != write_mark(tensor):
                self._known[name] = (tensor, write_mark(tensor), _description_of(tensor))
        return {name: self._known[name][2] for name in found}


def _captured(function: Any, batch: object) -> dict[str, str]:
    """Describe what the function has taken from its surroundings. Only one micro-batch's function will run."""
    traits: dict[str, str] = {}
    for name, captured in _surroundings(function):
        values = [(name, batch)] if captured is batch else _values_in(captured, name)
        traits |= {f"{path!r}, which the function captures,": _description_of(value) for path, value in values}
    code = getattr(getattr(function, "func", function), "__code__", None)
    where = type(function).__name__ if code is None else f"{code.co_name} of line {code.co_firstlineno}"
    return {"the function": where, **traits}


def _surroundings(function: Any) -> Iterator[tuple[str, object]]:
    """Yield by name what a function carries along: a partial's arguments, defaults, closure cells or `self`."""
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


def _values_in(value: object, path: str) -> Iterator[tuple[str, object]]:
    """Yield arrays and numbers, but not weights, the model's buffers, or the numbers in a list, which may be a log."""
    members = fields_of(value)
    if isinstance(value, nn.Module):  # It may be a criterion that forward has built.
        members = value.named_buffers(recurse=False) if isinstance(value, nn.modules.loss._Loss) else ()
    elif isinstance(value, Tensor | np.ndarray | numbers.Number) and not isinstance(value, nn.Parameter):
        yield path, value
    for key, member in itertools.islice(members, _MOST_MEMBERS):
        if not (isinstance(value, list) and isinstance(member, numbers.Number)):
            yield from _values_in(member, f"{path}.{key}")


def _description_of(value: Any) -> str:
    """Return a short text that is equal for equal values, on any rank, and that a message can show."""
    if isinstance(value, Tensor | np.ndarray):
        return f"shape {list(value.shape)} with hash {digest(value.flatten()[:_MOST_ELEMENTS])[:6]}"
    if fields := list(fields_of(value)):
        return f"a {type(value).__name__} with hash {digest([_description_of(field) for _, field in fields])[:6]}"
    return repr(value) if isinstance(value, str | numbers.Number | None) else f"a {type(value).__name__}"
