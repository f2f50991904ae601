"""This file notices a stream that calls the model, which must then not be read ahead of training."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fulmen.engine.forward.reads import ReadWatcher

T = TypeVar("T")
POINTER = "For data that the model makes, use fulmen.Rollouts, which resume exactly."


def watching_for_reads(batches: Iterator[T], model: nn.Module, note: Callable[[], None]) -> Iterator[T]:
    """Yield the batches, and call `note` as soon as reading one has used the model's trainable weights.

    Every torch function is watched for the first batch. For later ones, only calls of the model's layers are.
    """
    trainable = {name: one for name, one in model.named_parameters() if one.requires_grad}
    layers, called = trainable_layers(model), list[nn.Module]()
    watcher: ReadWatcher | None = ReadWatcher(trainable, counts=_uses_values)

    def note_call(layer: nn.Module, _: object) -> None:
        if id(layer) in layers:
            called.append(layer)

    while not called:
        with register_module_forward_pre_hook(note_call), watcher or contextlib.nullcontext():
            batch = next(batches, None)
        if watcher and watcher.names:
            called.append(model)
        watcher = None
        if called:
            note()
        if batch is None:
            return
        yield batch
    yield from batches


def _uses_values(function: Callable[..., object], result: object) -> bool:
    """Say whether a call uses a weight's values.

    Asking for its device, type or shape, as `x.to(weight)` does, is no use.
    """
    name = getattr(function, "__name__", "")
    is_like = name in ("to", "type_as") or name.startswith("new_") or name.endswith("_like")
    return hasattr(result, "requires_grad") and (not is_like or getattr(result, "requires_grad", False))


def trainable_layers(model: nn.Module) -> set[int]:
    """Return the ids of the layers that have weights of their own which training changes."""
    return {id(layer) for layer in model.modules() if any(one.requires_grad for one in layer.parameters(recurse=False))}


def refuse_in_worker(layers: set[int], then: Callable[[int], None] | None, worker: int) -> None:
    """Make a forked worker raise if its stream calls one of these layers, of which it has only an old copy."""

    def refuse(layer: nn.Module, _: object) -> None:
        if id(layer) in layers and not all(one.is_shared() for one in layer.parameters(recurse=False)):
            raise ValueError(
                "train: the stream calls the model in a worker, which has the weights of the epoch's start. Pass "
                f"num_workers=0. {POINTER}"
            )

    register_module_forward_pre_hook(refuse)
    if then:
        then(worker)
