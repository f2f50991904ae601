"""This file loads weights from safetensors files, a checkpoint or a run into a network, also a meta one."""

import json
import os
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError
from torch import Tensor, nn

from fulmen._support.libraries import has_adapters, is_from_transformers
from fulmen._support.names import listing, uncompiled
from fulmen.checkpoint import export, reading
from fulmen.checkpoint.conversions import converted_for
from fulmen.checkpoint.names import WEIGHTS
from fulmen.checkpoint.stored import Stored, in_safetensors
from fulmen.checkpoint.weights import is_callback_owned, load_weights
from fulmen.optim.selector import match_module, parse_patterns
from fulmen.run_folder import final
from fulmen.run_folder.status import STATUS, read_status
from fulmen.run_folder.storage import Storage

M = TypeVar("M", bound=nn.Module)
_INDEX = f"{WEIGHTS}.index.json"  # transformers' list of a large model's files.


def load_pretrained(network: M, path: str | os.PathLike[str], *, new: str | None = None) -> M:
    """Load saved weights into a network without ever holding all of them in memory, and return the network.

    A network on the meta device gets them when a run has sharded it, one layer at a time. Names are matched up to a
    common prefix, such as "transformer.". Load a base model before peft wraps it.

    Args:
        network: Any torch module.
        path: A local safetensors file, a folder from `save_pretrained` or `snapshot_download`, a checkpoint, or a run's
            folder.
        new: A regex for the submodules that start afresh, such as a new head. The file must have all other weights.

    Example:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        fulmen.load_pretrained(model, folder)
    """
    found = _read(Path(path).expanduser())
    if any(map(has_adapters, network.modules())) and not any("base_layer" in name for name in found):
        raise ValueError(
            "network: it has peft's adapters, and the file has none. Load the base model before peft wraps it."
        )
    patterns = () if new is None else parse_patterns(new, "new")
    live = {uncompiled(n): one for n, one in network.state_dict(keep_vars=True).items() if not is_callback_owned(n)}
    wanted = {name: one for name, one in live.items() if not match_module(patterns, name)}
    if patterns and len(wanted) == len(live):
        raise ValueError(f"new: {new!r} matches no module with weights.")
    if is_from_transformers(network) and not wanted.keys() <= found.keys():
        found = converted_for(network, found)
    saved = _renamed_for(wanted, found, path)
    _require_fit(wanted, saved, path)
    load_weights(network, saved, strict=False)
    return network


def _require_fit(live: Mapping[str, Any], saved: Mapping[str, Any], path: object) -> None:
    loaded = {id(live[name]) for name in saved}  # A tied weight is saved under one of its names.
    problems = [f"{name} is missing" for name, one in live.items() if id(one) not in loaded]
    problems += [
        f"{name} is {list(value.shape)} there and {list(live[name].shape)} here"
        for name, value in saved.items()
        if isinstance(value, Tensor | Stored) and value.shape != live[name].shape
    ]
    if problems:
        raise ValueError(
            f"The weights in {path} do not fit this network: {listing(problems)}. Name the modules that are meant to "
            "start afresh, as in new='classifier'."
        )


def _read(path: Path) -> Mapping[str, Any]:
    """Return the weights by name, mapped from their files or `Stored`."""
    if (path / STATUS).is_file() and read_status(Storage(path)).final is None:
        return final.read_final(Storage(path)).weights
    if path.exists() and path.suffix == ".ckpt":
        return export.final_weights(reading.read_lazily(path)["state_dict"])
    if (path / _INDEX).is_file():
        paths = [path / name for name in set(json.loads((path / _INDEX).read_bytes())["weight_map"].values())]
    else:
        paths = [path / WEIGHTS if path.is_dir() else path]
    try:
        return {name: tensor for one in paths for name, tensor in in_safetensors(one).items()}
    except (FileNotFoundError, SafetensorError) as error:
        raise ValueError(
            f"path: {path} has no weights to read ({error}). Give a safetensors file, a model's folder, a .ckpt or a "
            "run. For a model on the Hub, huggingface_hub.snapshot_download returns its folder."
        ) from None


def _renamed_for(names: Collection[str], saved: Mapping[str, Any], path: object) -> dict[str, Any]:
    """Return the saved weights that the network has, under its names. Either side's may have a prefix."""
    fits = Counter({("", ""): sum(name in names for name in saved)})  # By the prefixes to remove and to add.
    fits.update((prefix, "") for name in saved for prefix, rest in final.splits_of(name) if rest in names)
    fits.update(("", prefix) for name in names for prefix, rest in final.splits_of(name) if rest in saved)
    ((removed, added), most), *others = fits.most_common()
    if not most:
        raise ValueError(f"{path} has none of this network's weights. It has {listing(saved)}.")
    if (removed or added) and (rivals := ["".join(pair) for pair, count in others if count == most]):
        raise ValueError(
            f"{path} fits in several ways: as {listing(one[:-1] for one in [removed + added, *rivals])}. Pass the one "
            "network that is to get the weights, or use fulmen.Run(...).load_into(network, only=...)."
        )
    renamed = {added + name.removeprefix(removed): value for name, value in saved.items() if name.startswith(removed)}
    return {name: value for name, value in renamed.items() if name in names}
