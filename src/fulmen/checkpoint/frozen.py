"""This file leaves unchanged frozen parameters out of checkpoints but for fingerprints, under `save_frozen=False`."""

import copy
import functools
import hashlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fulmen._support import messages
from fulmen._support.names import listing, uncompiled
from fulmen._support.sharding import is_sharded
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.owned import source_of
from fulmen.checkpoint.weights import is_callback_owned

Fingerprints = dict[str, str]  # By name: "dtype shape hash".
_CHUNK = 2**20  # Words.


def fingerprint(tensor: Tensor, dtype: torch.dtype | None = None) -> str:
    """Hash a tensor's values as `dtype`. All ranks must call this for a sharded one.

    The values stay on their device, since sums of integers are the same on any.
    """
    whole = tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
    if dtype and whole.is_floating_point() and dtype.is_floating_point and whole.dtype != dtype:
        whole = whole.detach().to(dtype)
    sums = [total for part in _plain_parts(whole) for total in _checksums(part)]
    content = repr(torch.stack(sums).tolist() if sums else [])
    return f"{whole.dtype} {list(whole.shape)} {hashlib.sha256(content.encode()).hexdigest()[:16]}"


def _plain_parts(tensor: Any) -> list[Tensor]:
    """Return the ordinary tensors that a tensor is made of. A quantized one has several."""
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor.detach().to_dense()]
    return [part for name in tensor.__tensor_flatten__()[0] for part in _plain_parts(getattr(tensor, name))]


def _checksums(tensor: Tensor) -> Iterator[Tensor]:
    words = tensor.contiguous().reshape(-1).view({1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, torch.int32))
    return ((chunk * _factors(words.device)[: len(chunk)]).sum() for chunk in words.split(_CHUNK))


@functools.cache
def _factors(device: torch.device) -> Tensor:
    """Return the checksum's factors. They are odd, so one changed word shows, and random, so several do not cancel."""
    stream = bytearray(hashlib.shake_128(b"fulmen").digest(8 * _CHUNK))
    return (torch.frombuffer(stream, dtype=torch.int64) | 1).to(device)


def _parameters(module: nn.Module) -> dict[str, Tensor]:
    named = module.named_parameters(remove_duplicate=False)
    return {uncompiled(n): p for n, p in named if not (is_callback_owned(n) or nn.parameter.is_lazy(p) or p.is_meta)}


def fingerprints_in(checkpoint: Mapping[str, Any]) -> Fingerprints:
    return checkpoint_format.own_part(checkpoint).get("frozen", {})


def differing(module: nn.Module, fingerprints: Fingerprints) -> list[str]:
    """Return the names for which the module has other values, or none."""
    live, dtypes = _parameters(module), {n: _dtype(mark.split()[0]) for n, mark in fingerprints.items()}
    return [n for n, mark in fingerprints.items() if n not in live or fingerprint(live[n], dtypes[n]) != mark]


def require_same(module: nn.Module, fingerprints: Fingerprints) -> None:
    if names := differing(module, fingerprints):
        raise ValueError(
            f"The run was saved with save_frozen=False, without {len(fingerprints)} frozen parameters, and this module "
            f"has other values for {listing(names)}. Build it as the run's script did: from the same pretrained "
            "weights, or after the same torch.manual_seed."
        )


def _dtype(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))


def _holders(checkpoint: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Return each dict that holds a state dict, with its key there. `RestoreBest` has one too."""
    others = [checkpoint_format.own_part(checkpoint).get("restore_best")]
    others += [state for key, state in checkpoint.get("callbacks", {}).items() if key.startswith("RestoreBest(")]
    return [(checkpoint, "state_dict"), *((state, "weights") for state in others if state)]


def _is_average_of(key: str, names: Collection[str]) -> bool:
    return source_of(key) != key and source_of(key) in names


def put_back(checkpoint: dict[str, Any], module: nn.Module) -> None:
    """Make a checkpoint whole again, from a module that has the same frozen parameters."""
    if not (fingerprints := fingerprints_in(checkpoint)):
        return
    require_same(module, fingerprints)
    live, averages = _parameters(module), checkpoint_format.own_part(checkpoint)["frozen_averages"]
    for holder, key in _holders(checkpoint):
        holder[key].update({name: live[name].detach() for name in fingerprints})
        holder[key].update({name: live[source_of(name)].detach().to(_dtype(kind)) for name, kind in averages.items()})


class FrozenParameters:
    """`FrozenParameters` tracks which of a run's parameters are still as its script builds them."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._at_start: Fingerprints = {}
        self._left_out: dict[str, Tensor] = {}  # A checkpoint lacks these, and they have not trained since.
        self._originals: dict[str, Tensor] = {}  # The best checkpoint needs these values of ones that train now.
        self._has_told = False

    def note_start(self, dtype: torch.dtype | None) -> None:
        """Fingerprint the parameters before any checkpoint is loaded, in the `dtype` that they will be given."""
        self._at_start = {name: fingerprint(one, dtype) for name, one in _parameters(self.module).items()}

    def note_resume(self, checkpoint: Mapping[str, Any], of_the_best: Collection[str], *, is_fresh: bool) -> None:
        """Take over a checkpoint's fingerprints before it is loaded.

        `of_the_best` names what the best checkpoint leaves out. `is_fresh` says that the module is still as built.
        """
        fingerprints, live = fingerprints_in(checkpoint), _parameters(self.module)
        if fingerprints or not is_fresh:
            self._at_start = dict(fingerprints)
        self._left_out = {name: live[name] for name in fingerprints}
        self._originals = {n: _copy(live[n]) for n in of_the_best if n in live and n not in fingerprints}

    def leave_out(self, checkpoint: dict[str, Any]) -> None:
        """Replace the frozen parameters that are unchanged, and their averages, by fingerprints."""
        live = _parameters(self.module)
        frozen = [name for name in self._at_start if name in live and not live[name].requires_grad]
        self._at_start = {
            n: mark for n, mark in self._at_start.items() if n not in frozen or fingerprint(live[n]) == mark
        }
        found = {name: self._at_start[name] for name in frozen if name in self._at_start}
        averages = {n: str(v.dtype) for n, v in checkpoint["state_dict"].items() if _is_average_of(n, found)}
        checkpoint_format.part_to_fill(checkpoint).update(frozen=found, frozen_averages=averages)
        for holder, key in _holders(checkpoint):
            holder[key] = copy.copy(holder[key])  # It may be a callback's own.
            for name in (*found, *averages):
                holder[key].pop(name, None)
        self._left_out |= {name: live[name] for name in found if name not in self._originals}
        if not self._has_told:
            self._has_told, count = True, sum(one.numel() for one in {live[name] for name in found})
            messages.info(
                f"Checkpoints leave out {len(found)} frozen tensors with {count:,} parameters. To resume or load this "
                "run, its script must build them again with the same values."
            )

    def keep_originals(self) -> None:
        """Copy the parameters that were left out and have been unfrozen since. Call this before each batch."""
        for name in [name for name, parameter in self._left_out.items() if parameter.requires_grad]:
            self._originals[name] = _copy(self._left_out.pop(name))

    def originals(self, names: Collection[str]) -> dict[str, Tensor]:
        return {name: self._originals[name] for name in names if name in self._originals}


def _copy(parameter: Tensor) -> Tensor:
    """Copy a parameter to the host. Of a sharded one, each rank keeps its shard."""
    return parameter.detach().to("cpu", copy=True)
