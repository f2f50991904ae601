"""This file saves what training changes in a module and its state dict lacks. Each rank saves its own.

That is: the attributes of the module and of its layers, buffers that are not persistent, frozen networks in plain
containers, and ordinary buffers where ranks do not share them. DDP shares them after each update.
"""

import contextlib
import math
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric, MetricCollection

from fulmen._support import lightning, secrets, values
from fulmen._support.names import WRAPPED, uncompiled
from fulmen._support.sharding import is_sharded
from fulmen.checkpoint.schema import ModuleState
from fulmen.checkpoint.snapshot import is_loadable, loadable_settings, on_cpu
from fulmen.engine import lost_state
from fulmen.engine.attributes import names_set_by_user
from fulmen.engine.forward.snapshot import Place, layers_of

_SAVED_ELSEWHERE = (nn.Module, type, LightningDataModule, DataLoader, Dataset, LRScheduler)
_HPARAMS = "hparams."
_DESCRIBED = "fulmen.described"  # The only key of a state that needed `values.to_saved`.
_LARGEST_COUNTER = 64  # Elements.


class _Copy(NamedTuple):
    """`_Copy` holds what it takes to see that an attribute has changed, and to put it back."""

    signature: object
    value: Any  # The attribute itself.
    saved: Any  # A copy of its contents, or `...` where none can be made.


class UnsavedState:
    """`UnsavedState` compares the module with how it was when its optimizers were built, and saves the differences."""

    def __init__(self, module: LightningModule) -> None:
        self._module, self._has_own_buffers = module, False
        if (trainer := lightning.attached_trainer(module)) and not trainer.is_global_zero:  # Rank 0's are saved anyway.
            wrapper = trainer.strategy.model
            self._has_own_buffers = not (isinstance(wrapper, DistributedDataParallel) and wrapper.broadcast_buffers)
        self.find_layers()
        self._at_first = self.signatures()
        self._at_train_start: dict[str, object] = {}
        self.rebuilt: dict[str, object] = {}  # The signatures of what hooks make anew before anything can read it.
        self._as_loaded: dict[str, object] = {}
        datasets = {name: value for name, value in self.live().items() if isinstance(value, Dataset)}
        self._datasets = weakref.WeakValueDictionary(datasets)

    def find_layers(self) -> None:
        """List the module's layers anew, since a hook may have added or replaced one."""
        self._registered = set(self._module.modules())
        self._layers = {
            f"{uncompiled(name)}." if name else "": layer
            for name, layer in layers_of(self._module, with_callbacks=False)
            if not (isinstance(layer, Metric | MetricCollection) or layer._modules.keys() & WRAPPED)
        }

    def note_train_start(self) -> None:
        """Remember what the hooks up to `on_train_start` have set, as opposed to training."""
        self.find_layers()
        self._at_train_start = self.signatures()

    def live(self) -> dict[str, Any]:
        """Return, by name, each attribute and each buffer that the state dict lacks."""
        found = {}
        for prefix, layer in self._layers.items():
            for key, buffer in layer._buffers.items():
                is_left_out = key in layer._non_persistent_buffers_set or layer not in self._registered
                if (is_left_out or self._has_own_buffers) and not is_sharded(buffer):
                    found[prefix + key] = buffer
            for key in names_set_by_user(layer):
                value = vars(layer)[key]
                if not (prefix and isinstance(value, Tensor) and value.requires_grad):  # Forward makes that one anew.
                    found[prefix + key] = value
        return found | {_HPARAMS + key: value for key, value in self._hparams().items() if isinstance(key, str)}

    def _hparams(self) -> dict[Any, Any]:
        hparams = vars(self._module).get("_hparams")
        return hparams if isinstance(hparams, dict) else {}

    def _place_of(self, name: str) -> Place | None:
        if name.startswith(_HPARAMS):
            return self._hparams(), name.removeprefix(_HPARAMS)
        prefix, dot, key = name.rpartition(".")
        if (layer := self._layers.get(prefix + dot)) is None or key in layer._parameters or key in layer._modules:
            return None
        return layer._buffers if key in layer._buffers else vars(layer), key

    def signatures(self, names: Collection[str] | None = None) -> dict[str, object]:
        if names is not None and not names:
            return {}
        return {name: values.signature(value) for name, value in self.live().items() if names is None or name in names}

    def objects(self) -> dict[str, Any]:
        """Return the attributes that have a `state_dict` and that nobody else saves."""
        found = {name: value for name, value in self.live().items() if _has_state(value) and _HPARAMS not in name}
        optimizers = trainer.optimizers if (trainer := lightning.attached_trainer(self._module)) else []
        return {name: one for name, one in found.items() if not (isinstance(one, Optimizer) and one in optimizers)}

    def state_dict(self, earlier: Mapping[str, Any], objects: Mapping[str, Any]) -> ModuleState:
        """Return what has changed. `earlier` values stand in for the live ones, and `objects` are their states."""
        states, left_out = _loadable_states(objects)
        state: ModuleState = {"values": {}, "set_at_start": [], "objects": states}
        unsaved = []
        for name, live in self.live().items():
            value = earlier.get(name, live)
            if (signature := values.signature(value)) == self._at_first.get(name, ...):
                continue
            is_from_start = signature == self._at_train_start.get(name, ...)
            if is_from_start and isinstance(value, Dataset):
                continue
            try:
                state["values"][name] = values.to_saved(value, self._datasets)
            except values.UnsavableError as kind:
                unsaved.append(name)
                is_data = type(value) in values.CONTAINERS or isinstance(value, Dataset)
                if is_data and "." not in name and not is_from_start and signature != self.rebuilt.get(name):
                    left_out[name] = f"{name} holds an object of the class {kind}"
                continue
            if is_from_start and type(value) in values.ATOMS:
                state["set_at_start"].append(name)
            if type(value) in (str, dict) and secrets.are_in(name, value):
                del state["values"][name]
        _drop_private_flags(state["values"], beside=unsaved)
        if left_out:
            state["left_out"] = left_out
            lost_state.give_notice(self._module, left_out.values())
        return state

    def load_state_dict(self, saved: ModuleState, *, hooks_decide: bool) -> None:
        """Put the saved values in.

        With `hooks_decide`, a number that a hook has worked out before training, such as the run's length, is kept.
        """
        now, known = self.signatures(), dict(self._datasets)
        for name, value in saved["values"].items():
            is_set_by_hook = name in saved["set_at_start"] and now.get(name, ...) != self._at_first.get(name, ...)
            if not (hooks_decide and is_set_by_hook) and now.get(name, ...) != self._as_loaded.get(name, ()):
                self._as_loaded[name] = values.signature(self._set(name, value, known))
        self._at_train_start = {n: one for n, one in self._at_train_start.items() if n in saved["set_at_start"]}
        for name, one in self.objects().items():
            if isinstance(state := saved["objects"].get(name), dict) and _DESCRIBED in state:
                restored = values.from_saved(state[_DESCRIBED], None, self._module.device)
                one.load_state_dict(values.with_factories_of(one.state_dict(), restored))
            else:
                load_states({name: one}, saved["objects"])

    def _set(self, name: str, saved: Any, known: values.Known) -> object:
        if (place := self._place_of(name)) is None:
            return None
        table, key = place
        table[key] = values.from_saved(saved, table.get(key), self._module.device, known)
        return table[key]

    def numbers(self) -> dict[str, float]:
        return {name: one for name, one in self.live().items() if type(one) in (int, float) and math.isfinite(one)}

    @contextlib.contextmanager
    def with_numbers(self, numbers: Mapping[str, float]) -> Iterator[None]:
        with self.kept():
            for name, number in numbers.items():
                self._set(name, number, {})
            yield

    def loaded_names(self) -> set[str]:
        return set(self._as_loaded)

    def unsaved_signature(self) -> object:
        """Return something that differs once the module has changed in a way that no checkpoint would hold."""
        self.find_layers()
        found: dict[str, object] = {}
        for prefix, layer in self._layers.items():
            found[prefix] = (id(layer), len(layer._forward_hooks), len(layer._forward_pre_hooks))
        for name, value in self.live().items():
            is_saved = _has_state(value) or isinstance(value, _SAVED_ELSEWHERE) or _is_savable(value)
            if not is_saved and name != "forward":  # DDP leaves a bound method there.
                fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                found[name] = (values.signature(value), values.signature(dict(fields)))
        return found

    # Undoing changes

    def copy_values(self, names: Collection[str] | None = None) -> dict[str, _Copy]:
        found = {name: value for name, value in self.live().items() if names is None or name in names}
        known = {name: value for name, value in found.items() if isinstance(value, Dataset)}
        copies = {name: _Copy(values.signature(value), value, ...) for name, value in found.items()}
        for name, value in found.items():
            if name not in known:
                with contextlib.suppress(values.UnsavableError):
                    copies[name] = copies[name]._replace(saved=on_cpu(values.to_saved(value), frozen=True))
        return copies

    def put_back(self, copies: Mapping[str, _Copy], *, removes_new: bool = False, only_these: bool = False) -> None:
        """Undo what has changed since `copy_values`.

        An object that no checkpoint could hold was missing, and has now been made. It stays unless `removes_new`.
        """
        if only_these and not copies:
            return
        self.find_layers()
        for name, value in self.live().items():
            before = copies.get(name)
            if only_these and before is None:
                continue
            if (before and values.signature(value) == before.signature) or not (removes_new or _is_savable(value)):
                continue
            table, key = self._place_of(name) or ({}, "")
            if before is None:
                if removes_new and _is_savable(value):
                    del table[key]
            elif before.saved is not ...:
                table[key] = values.from_saved(before.saved, before.value, self._module.device)
            else:
                table[key] = before.value

    @contextlib.contextmanager
    def kept(self, *, removes_new: bool = False) -> Iterator[None]:
        copies = self.copy_values()
        try:
            yield
        finally:
            self.put_back(copies, removes_new=removes_new)


def _is_savable(value: object) -> bool:
    try:
        values.to_saved(value)
    except values.UnsavableError:
        return False
    return True


def _drop_private_flags(saved: dict[str, Any], *, beside: list[str]) -> None:
    """Leave out a flag such as `_is_built` where its layer has gained an object that no checkpoint can hold."""
    layers = {name.rpartition(".")[0] for name in beside}
    for name, value in list(saved.items()):
        layer, _, key = name.rpartition(".")
        if value is True and key.startswith("_") and layer in layers:
            del saved[name]


def _loadable_states(objects: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the states that a checkpoint can hold, and a phrase for each of the others."""
    states, left_out = {}, {}
    for name, state in objects.items():
        if is_loadable(plain := loadable_settings(state)):
            states[name] = plain
            continue
        try:
            states[name] = {_DESCRIBED: values.to_saved(state)}
        except values.UnsavableError as kind:
            left_out[name] = f"{name}.state_dict() holds an object of the class {kind}"
    return states, left_out


def states_of(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return these objects' states, copied far enough that counters and lists can move on without changing them."""
    return {name: _copy_counters(one.state_dict()) for name, one in objects.items()}


def load_states(objects: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """Give each object a copy of its state, if `states` has one under its name."""
    for name, one in objects.items():
        if states.get(name):
            tensors = getattr(one, "shadow_params", None)
            one.load_state_dict(on_cpu(states[name], frozen=True))
            if tensors and hasattr(one, "to"):  # diffusers' EMAModel takes the saved tensors where they are.
                one.to(tensors[0].device)


def _copy_counters(value: Any) -> Any:
    """Copy a state's containers and small tensors.

    Larger tensors are shared. They are typically weights, which change only at updates and would be slow to copy.
    """
    if isinstance(value, Tensor):
        return value.detach().clone() if value.numel() <= _LARGEST_COUNTER else value
    if type(value) is dict:
        return {key: _copy_counters(item) for key, item in value.items()}
    if type(value) is list and value and isinstance(value[0], dict | list | Tensor):
        return list(map(_copy_counters, value))
    return value.copy() if isinstance(value, dict | list | set) else value


def _has_state(value: object) -> bool:
    kind = type(value)  # Asking the value itself might run a `__getattr__` of the user's.
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") and not issubclass(kind, _SAVED_ELSEWHERE)
