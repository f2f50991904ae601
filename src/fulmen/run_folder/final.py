"""This file finds a run's final weights, reads them, and loads them into a module."""

import json
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from fulmen._support import environment, messages
from fulmen._support.monitor import BestScore
from fulmen._support.names import listing, uncompiled
from fulmen.checkpoint import export, folder, frozen, reading
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.names import WEIGHTS
from fulmen.checkpoint.stored import Stored
from fulmen.checkpoint.weights import is_callback_owned, load_weights, made_whole
from fulmen.optim.selector import Patterns, match_module
from fulmen.run_folder.record import Record
from fulmen.run_folder.status import STATUS, checkpoints_of, read_config, read_status
from fulmen.run_folder.storage import Storage


class Final(NamedTuple):
    """`Final` holds a run's final weights and what was logged for them."""

    weights: Mapping[str, Any]  # Those of a folder of shards are `Stored`.
    frozen: frozen.Fingerprints  # They stand for the weights that `save_frozen=False` has left out.
    metrics: dict[str, float]
    best_path: Path | None = None  # It is set if a `monitor` chose the weights.
    step: int | None = None  # How many updates the weights have had, if that is known.
    chosen_by: str | None = None  # The value by which they are the best. None means that they are the last.


def _final_of(
    checkpoint: Mapping[str, Any], metrics: dict[str, float], path: Path | None = None, chosen_by: str | None = None
) -> Final:
    weights, fingerprints = export.final_weights(checkpoint["state_dict"]), frozen.fingerprints_in(checkpoint)
    return Final(weights, fingerprints, metrics, path, checkpoint.get("global_step"), chosen_by)


def read_export(path: Path, metrics: dict[str, float] | None = None) -> Final:
    try:
        with safe_open(path, "pt") as file:
            fingerprints = json.loads((file.metadata() or {}).get(export.FROZEN, "{}"))
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}). Call fit on the finished run, which writes it again.") from None
    return Final(load_file(path), fingerprints, metrics or {})


def choose(
    run_dir: Path,
    record: Record,
    last_path: Path,
    *,
    trusts_export: bool,
    may_lose_best: bool = False,
    is_whole: Callable[[Path], bool] = folder.is_whole,
) -> Final:
    """Return the best weights, or else the last, and note in `record` which they are.

    Best weights that are lost are an error, unless `may_lose_best` lets the last ones stand in.
    """
    if record.final_name() == record.kept[-1]:
        record.take_last_as_best()
        return _final_of(reading.read_lazily(last_path), record.last_metrics, last_path, record.monitor)
    best_path = last_path.with_name(record.best_name) if record.best_name else None
    if best_path and is_whole(best_path):
        return _final_of(reading.read_lazily(best_path), record.best_metrics, best_path, record.monitor)
    if trusts_export and record.best_metrics and (run_dir / WEIGHTS).exists():  # It is the best's only copy now.
        return read_export(run_dir / WEIGHTS, record.best_metrics)._replace(chosen_by=record.monitor)
    if best_path or record.best_metrics:
        if not may_lose_best:
            raise ValueError(
                f"The best checkpoint of {run_dir}, by {record.monitor!r}, is gone or damaged. Restore it from a "
                f"backup. To take the last weights, call fit with on_change='warn', or load {last_path.name}."
            )
        messages.warn("The best checkpoint does not load, so the last weights are final.")
    record.forget_best()
    return _last_or_restored(reading.read_lazily(last_path), record)


def _last_or_restored(last: Mapping[str, Any], record: Record) -> Final:
    """Return the weights that a `RestoreBest` has chosen, unless there are none or the last ones scored better."""
    chosen = checkpoint_format.own_part(last).get("restore_best")
    if chosen and chosen.get("monitor", "").startswith("val_") and chosen["step"] < record.steps_completed:
        score = record.last_metrics.get(chosen["monitor"], math.nan)
        if BestScore(chosen["score"]).update(score, chosen["mode"]):
            chosen = None
    if chosen:
        best = {**last, "state_dict": chosen["weights"], "global_step": chosen.get("step")}
        return _final_of(best, chosen["metrics"], chosen_by=chosen.get("monitor", "RestoreBest"))
    return _final_of(last, record.last_metrics)


def read_final(storage: Storage) -> Final:
    """Read a run's final weights. For an unfinished run, those are the ones that would be final if it ended now."""
    status = read_status(storage)
    is_exported = status.final is not None and WEIGHTS in storage.entries()
    if not storage.is_local:
        stored = {f"checkpoints/{name}": f"checkpoints/{at}" for name, at in checkpoints_of(storage, status).items()}
        needed = [*list(stored)[-1:], f"checkpoints/{(status.mirror or {}).get('best')}"]
        wanted = {WEIGHTS: WEIGHTS} if is_exported else {name: at for name, at in stored.items() if name in needed}
        with tempfile.TemporaryDirectory() as copy:  # What is mapped outlives it.
            with storage.explained("Could not read"):
                for name, source in wanted.items():
                    storage.download(source, Path(copy, name))
            final = _read_here(Path(copy), storage, status.final if is_exported else None)
            return final._replace(weights=made_whole(final.weights))
    return _read_here(Path(storage.root), storage, status.final if is_exported else None)


def _read_here(run_dir: Path, storage: Storage, exported_metrics: dict[str, float] | None) -> Final:
    if exported_metrics is not None:
        return read_export(run_dir / WEIGHTS, exported_metrics)
    if found := folder.newest_whole(run_dir / "checkpoints"):
        return choose(run_dir, Record.of(found.checkpoint), found.path, trusts_export=False)
    if (run_dir / WEIGHTS).exists():
        return read_export(run_dir / WEIGHTS)
    raise ValueError(f"{storage} has no weights yet: its run has saved no checkpoint.")


def load_into(module: nn.Module, final: Final, only: Patterns = ()) -> None:
    """Load the weights, or those that `only` chooses. Nothing changes unless all of them are there and fit."""
    live = {uncompiled(name): value for name, value in module.state_dict().items() if not is_callback_owned(name)}
    if not live.keys() & {*final.weights, *final.frozen} and (prefix := _prefix_of(live, final, only)):
        only = () if match_module(only, f"{prefix}weight") else only
        weights, marks = (
            {name.removeprefix(prefix): one for name, one in table.items() if name.startswith(prefix)}
            for table in (final.weights, final.frozen)
        )
        final = final._replace(weights=weights, frozen=marks)
    wanted = [name for name in live if not only or match_module(only, name)]
    if only and not wanted:
        known = listing(name for name, _ in module.named_modules() if name and not is_callback_owned(name))
        raise ValueError(f"only: {only[0].pattern!r} matches no module with weights. Modules here: {known}.")
    buffers = {uncompiled(name) for name, _ in module.named_buffers()}
    problems = [f"{name} is missing" for name in wanted if name not in final.weights and name not in final.frozen]
    problems += [
        f"{name} is {list(saved.shape)} there and {list(live[name].shape)} here"
        for name in wanted
        if isinstance(saved := final.weights.get(name), Tensor | Stored) and name not in buffers
        if not nn.parameter.is_lazy(live[name]) and saved.shape != live[name].shape
    ]
    if problems:
        networks = listing(dict.fromkeys(name.partition(".")[0] for name in (*final.weights, *final.frozen)))
        raise ValueError(
            f"The run's weights do not fit this module: {'; '.join(problems)}. The run has {networks}. To load a "
            "part, name it with only=."
        )
    frozen.require_same(module, {name: final.frozen[name] for name in wanted if name in final.frozen})
    saved = {name: value for name, value in final.weights.items() if not is_callback_owned(name)}
    chosen = {name: value for name, value in saved.items() if not only or match_module(only, name)}
    load_weights(module, chosen, strict=False)
    if unused := sorted(chosen.keys() - set(map(uncompiled, module.state_dict()))):
        messages.info(f"The module has no place for {len(unused)} of the run's weights: {listing(unused)}.")


def splits_of(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut a qualified name after one of its dots."""
    return ((name[: at + 1], name[at + 1 :]) for at, letter in enumerate(name) if letter == ".")


def _prefix_of(live: Mapping[str, Any], final: Final, only: Patterns) -> str | None:
    """Return the place in the run's module of the network that a bare one stands for, such as "lm."."""
    fits: Counter[str] = Counter()  # A name counts once, and once more if its shape is right too.
    for name in (*final.weights, *final.frozen):
        for prefix, rest in splits_of(name):
            if rest in live and not is_callback_owned(name):
                has_shape = name not in final.weights or _shape_of(final.weights[name]) == _shape_of(live[rest])
                fits[prefix] += 2 if has_shape else 1
    chosen = [prefix for prefix in fits if match_module(only, f"{prefix}weight")]
    if only and fits and not (chosen or any(match_module(only, name) for name in live)):
        raise ValueError(f"only: {only[0].pattern!r} matches none of the run's {listing(one[:-1] for one in fits)}.")
    chosen = chosen or list(fits)
    best = [prefix for prefix in chosen if fits[prefix] == max(fits[other] for other in chosen)]
    if len(best) > 1:
        raise ValueError(
            f"The run has several networks that fit this one: {listing(prefix[:-1] for prefix in best)}. Choose one, "
            f"as in only={best[0][:-1]!r}."
        )
    return best[0] if best else None


def _shape_of(value: Any) -> object:
    return None if nn.parameter.is_lazy(value) else getattr(value, "shape", None)


def as_checkpoint(source: object) -> dict[str, Any] | None:
    """Read a run's folder or its export as a checkpoint, for `load_from_checkpoint`. Return None for anything else."""
    if not isinstance(source, str | Path):
        return None
    is_export, is_url = str(source).endswith(".safetensors"), "://" in str(source)
    if not is_export and (str(source).endswith(".ckpt") or not (is_url or Path(source).expanduser().is_dir())):
        return None
    storage = Storage(source)
    if is_url and not is_export and (str(source).startswith("http") or STATUS not in storage.entries()):
        return None
    with tempfile.TemporaryDirectory() as copy:
        path = Path(storage.root) if storage.is_local else Path(copy, WEIGHTS)
        if is_export and not storage.is_local:
            storage.download("", path)
        final = read_export(path) if is_export else read_final(storage)
    hparams = {} if is_export else read_config(storage)["fulmen"].get("hparams", {})
    checkpoint = {"state_dict": made_whole(final.weights), "hyper_parameters": hparams}
    checkpoint_format.part_to_fill(checkpoint).update(
        frozen=final.frozen, frozen_averages={}, from_environment=environment.references_among(hparams)
    )
    return checkpoint
