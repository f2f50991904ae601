"""This file gives memory and values to a model that was built on the meta device, after it has been sharded.

One layer at a time is made whole on the CPU, from a seed of its own or from the file that was loaded into it. Each rank
keeps its shard of that. So the weights are the same on any number of ranks, and no rank holds the whole model.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fulmen._support import lightning, rng
from fulmen._support.libraries import is_from_transformers
from fulmen._support.names import uncompiled
from fulmen._support.sharding import is_sharded, local_part, sharded_like
from fulmen.checkpoint import deferred
from fulmen.checkpoint.stored import loaded
from fulmen.engine.initializers import initialize, is_set_from_outside

_FIX = (
    "Set it in a reset_parameters method of its layer or of a module around that, or build it outside the meta block."
)
_UNWRITTEN = 0xFF  # In every type of float, a number made of this byte is NaN.

Watcher = Callable[[str, Tensor, int | None], None]  # It gets a name, the whole value, and the seed if it was drawn.


class _Place(NamedTuple):
    """`_Place` says where a layer holds a parameter or a buffer."""

    layer: nn.Module
    key: str

    @property
    def table(self) -> dict[str, Tensor | None]:
        return self.layer._parameters if self.key in self.layer._parameters else self.layer._buffers  # type: ignore[return-value]


def has_meta_tensors(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))


def spare_from_teardown(module: LightningModule) -> None:
    """Keep a failed run's error in sight. Lightning would go on to move the module to the CPU, and fail on meta."""
    strategy = module.trainer.strategy

    def teardown() -> None:
        del vars(strategy)["teardown"]
        with lightning.overriding(module, cpu=lambda: module):
            strategy.teardown()

    if has_meta_tensors(module):
        vars(strategy)["teardown"] = teardown


class MetaWeights:
    """`MetaWeights` serves one module, from before its `configure_model` until it has its weights."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._writes: dict[_Place, int] = {}  # How often the script has written to each tensor on meta.
        self._twins: dict[nn.Module, nn.Module] = {}  # For each transformers model, one as it is when new.

    def count_writes(self) -> None:
        """Note how often each tensor has been written to. Sharding replaces them, and their counts start again."""
        deferred.refuse_later_changes(self._module)
        for tensor, (place, *_) in _places_of(self._module).items():
            if tensor.is_meta and not is_sharded(tensor):
                self._writes[place] = tensor._version

    def materialize(self, device: torch.device, seed: int, watch: Watcher) -> None:
        """Replace each meta tensor by a real one on `device`. If one cannot be initialized, nothing changes."""
        module, places = self._module, _places_of(self._module)
        waiting = {tensor for tensor in places if tensor.is_meta}
        real: dict[Tensor, Tensor] = {}
        with _stand_ins(places) as put_stand_ins_back, rng.set_aside():
            own = {layer: list[Tensor]() for layer in module.modules()}  # A tied tensor counts for its first layer.
            for tensor in filter(waiting.__contains__, places):
                own[places[tensor][0].layer].append(tensor)
            for name, path in _paths(module):
                if not (tensors := own.pop(path[-1], None)):
                    continue
                names = {tensor: uncompiled(f"{name}.{places[tensor][0].key}").lstrip(".") for tensor in tensors}
                saved = {one: value for one in tensors if (value := _deferred_value(places[one])) is not None}
                for tensor, value in saved.items():
                    watch(names[tensor], whole := loaded(value), None)
                    real[tensor] = _with_values(tensor, whole, device)
                if drawn := {tensor: places[tensor] for tensor in tensors if tensor not in saved}:
                    rng.seed_host(rng.derive_seed(seed, "initial weights", uncompiled(name)))
                    for tensor, whole in self._initialized(path, drawn, names):
                        watch(names[tensor], whole, seed)
                        real[tensor] = _with_values(tensor, whole, device)
                    put_stand_ins_back()
        _refuse_loose_tensors(module)
        for tensor, value in real.items():
            for layer, key in places[tensor]:
                setattr(layer, key, value)
        deferred.clear(module)
        self._writes, self._twins = {}, {}

    def _initialized(
        self, path: Sequence[nn.Module], places: dict[Tensor, list[_Place]], names: dict[Tensor, str]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each of one layer's meta tensors with its first values, whole."""
        blanks = {tensor: _blank(tensor) for tensor in places}
        for tensor, blank in blanks.items():
            for place in places[tensor]:
                place.table[place.key] = blank
        try:
            initialize(path)
        except (RuntimeError, NotImplementedError, ValueError, TypeError) as error:
            raise ValueError(
                f"{next(iter(names.values()))} is on the meta device, and initializing its layer alone has failed: "
                f"{error}. Build that layer outside the meta block, or give it weights with fulmen.load_pretrained."
            ) from error
        for tensor, (place, *_) in places.items():
            whole = place.table[place.key]
            if whole is None or whole.is_meta or _is_unwritten(whole):
                raise ValueError(f"{names[tensor]} is on the meta device, and nothing initializes it. {_FIX}")
            if whole is blanks[tensor] and self._was_set_by_script(path, place, whole._version):
                raise ValueError(
                    f"{names[tensor]} was set after its layer was built, and on the meta device that has no effect. "
                    f"{_FIX} To load weights, use fulmen.load_pretrained."
                )
            yield tensor, whole.detach()

    def _was_set_by_script(self, path: Sequence[nn.Module], place: _Place, by_initializers: int) -> bool:
        """Say whether a tensor was written to more often than its initializers do, or was replaced by a new one."""
        if (writes := self._writes.get(place)) is None:
            return False
        if is_set_from_outside(path):
            return writes > max(1, by_initializers)
        if model := next(filter(is_from_transformers, path), None):  # On meta it has skipped its own initializer.
            if writes > 1 and (twin := self._twin_of(model, place)) is not None:
                return writes > max(1, twin._version)
            return writes > max(1, by_initializers)
        others = [self._writes.get(_Place(place.layer, key), 0) for key in place.layer._parameters if key != place.key]
        is_torchs_parameter = (
            type(place.layer).__module__.startswith("torch.nn.") and place.key in place.layer._parameters
        )
        return writes > max(1, by_initializers) or (is_torchs_parameter and not writes and any(others))

    def _twin_of(self, model: Any, place: _Place) -> Tensor | None:
        """Return the tensor at the same place in a model that has just been built, if that has one."""
        if model not in self._twins:
            kind = next(one for one in type(model).__mro__ if not one.__module__.startswith("torch."))  # Not FSDP2's.
            with torch.device("meta"):
                self._twins[model] = kind(copy.deepcopy(model.config))
        name = next(uncompiled(name) for name, layer in model.named_modules() if layer is place.layer)
        return self._twins[model].state_dict(keep_vars=True).get(f"{name}.{place.key}".lstrip("."))


def _places_of(module: nn.Module) -> dict[Tensor, list[_Place]]:
    """Map each parameter and buffer to where it is held. A tied one has several places."""
    places: dict[Tensor, list[_Place]] = {}
    for layer in module.modules():
        for key, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            if tensor is not None and not nn.parameter.is_lazy(tensor):
                places.setdefault(tensor, []).append(_Place(layer, key))
    return places


def _paths(layer: nn.Module, name: str = "") -> Iterator[tuple[str, tuple[nn.Module, ...]]]:
    """Yield each layer's name, and the modules that lead down to it."""
    yield name, (layer,)
    for key, child in layer.named_children():
        for inner_name, path in _paths(child, f"{name}.{key}".lstrip(".")):
            yield inner_name, (layer, *path)


@contextlib.contextmanager
def _stand_ins(places: dict[Tensor, list[_Place]]) -> Iterator[Callable[[], None]]:
    """Replace all tensors by whole meta ones, so that an initializer neither meets a shard nor overwrites a value."""

    def put(tensors: dict[Tensor, Tensor]) -> None:
        for tensor, its_places in places.items():
            for place in its_places:
                place.table[place.key] = tensors[tensor]

    stand_ins = {one: _of_same_kind(one, torch.empty(one.shape, dtype=one.dtype, device="meta")) for one in places}
    put(stand_ins)
    try:
        yield lambda: put(stand_ins)
    finally:
        put({tensor: tensor for tensor in places})


def _deferred_value(places: Sequence[_Place]) -> object:
    values = (deferred.values_of(place.layer).get(place.key) for place in places)
    return next((value for value in values if value is not None), None)


def _of_same_kind(original: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, original.requires_grad) if isinstance(original, nn.Parameter) else values


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.data.reshape(-1).view(torch.uint8)


def _blank(like: Tensor) -> Tensor:
    blank = torch.empty(like.shape, dtype=like.dtype, device="cpu")
    _bytes_of(blank).fill_(_UNWRITTEN)
    return _of_same_kind(like, blank)


def _is_unwritten(tensor: Tensor) -> bool:
    """Say whether any of a blank's floats is left. Integers may well be made of that byte, so all must be left."""
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return bool(tensor.numel() and not tensor._version and (_bytes_of(tensor) == _UNWRITTEN).all())


def _with_values(meta: Tensor, whole: Tensor, device: torch.device) -> Tensor:
    """Return a real tensor with the layout of a meta one, and with this rank's part of `whole` in it."""
    real = torch.empty_like(meta.detach(), device=device)
    local_part(real).copy_(local_part(sharded_like(meta, whole)))
    real = _of_same_kind(meta, real)
    if not is_sharded(meta):
        vars(real).update(vars(meta))  # Models mark parameters so, as with `_no_weight_decay`.
    return real


def _refuse_loose_tensors(module: nn.Module) -> None:
    """Raise for a meta tensor that is neither a parameter nor a buffer, and that no initializer has replaced."""
    for prefix, layer in module.named_modules():
        for key, value in vars(layer).items():
            if isinstance(value, Tensor) and value.is_meta and key != "_example_input_array":
                name = uncompiled(f"{prefix}.{key}").lstrip(".")
                raise ValueError(f"{name} is on the meta device, and nothing initializes it. {_FIX}")
