"""Defines `fit`, which trains, goes on training, or finds that there is nothing left to train."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import IterableDataset

from fulmen._support import lightning, messages, rng
from fulmen._support.batch import fields_of
from fulmen._support.monitor import scalar_metrics
from fulmen.data.datamodule import DataModule
from fulmen.data.datasets import is_array, refuse_columns, several
from fulmen.engine.plain_module import as_lightning_module, refuse_other_package
from fulmen.run import attempts, end_hooks, ending, first_rank, noise, signals
from fulmen.run.ending import Result
from fulmen.run.options import KEEP_LAST, Options, parse_options, parse_trainer_flags
from fulmen.run.parts import RunParts
from fulmen.run.trainer import build_run


def fit(
    module: LightningModule,
    train: Any = None,
    val: Any = None,
    *,
    run_dir: str | Path | None = None,
    seed: int | None = None,
    monitor: str | None = None,
    mode: str | None = None,
    patience: int | None = None,
    save_every: int | timedelta | None = None,
    keep_last: int | None = KEEP_LAST,
    resume_hparams: str = "checkpoint",
    sharded_checkpoints: bool = False,
    config: Any = None,
    validate_every: int | None = None,
    on_change: str | None = None,
    branch_from: str | Path | None = None,
    save_frozen: bool = True,
    mirror: str | Path | None = None,
    micro_batch_size: int | str | None = None,
    on_nonfinite: str | None = None,
    stall_timeout: float | timedelta | None = None,
    **trainer_flags: Any,
) -> Result:
    """Train in `run_dir`. The same call again resumes exactly, or returns a finished run's result.

    The module ends with the final weights, which are also in `run_dir / "model.safetensors"`.

    Args:
        module: Any LightningModule, such as a `fulmen.Module`.
        train: A DataModule of any kind, or a loader. None takes the module's own `train_dataloader`.
        val: A validation loader or a list of them, if `train` is a loader.
        run_dir: A local or mounted folder, for checkpoints, logs and the final weights. Default: runs/<the script's
            name>, or a folder beside it for each new experiment.
        seed: For all randomness from here on. None takes torch's current seed.
        monitor: A logged value. The weights at its best are the final ones.
        mode: "min" or "max". None infers it for a loss or a declared metric.
        patience: Stop after this many checks of `monitor` without a gain.
        save_every: Steps or a time between checkpoints, besides the one at each epoch's end. Default: 10 minutes.
        keep_last: How many checkpoints to keep besides the best. None keeps all.
        resume_hparams: Whose optimizer settings a resumed run takes: the "checkpoint"'s or the new "config"'s.
        sharded_checkpoints: Under FSDP2, write folders of shards in place of single files.
        config: Any mapping that describes the run. It is saved, and sent to the loggers.
        validate_every: Steps between validations, counted across epochs, in place of those at epochs' ends.
        on_change: If the folder's run is another experiment: raise an "error" (the default with a `run_dir`), take a
            "new" folder beside it (the default without one), "overwrite" that run, or "warn" and go on with it.
        branch_from: A checkpoint, or a run's folder for its newest, that a new `run_dir` goes on from.
        save_frozen: False leaves out of all files the frozen parameters that have not changed.
        mirror: A folder or an fsspec URL. The run is copied there as it goes, and fetched from there if need be.
        micro_batch_size: Split each batch into micro-batches of this size. "auto" halves it when memory runs out.
        on_nonfinite: "skip" (the default), "raise" or "ignore" an update whose loss or gradient is NaN or infinite.
        stall_timeout: Seconds without progress after which the log says where each rank is. Default: 5 minutes, or ten
            times the run's longest pause so far.
        **trainer_flags: For `lightning.Trainer`.

    Example:
        result = fulmen.fit(module, data, run_dir="runs/a", max_epochs=10, monitor="val_loss")
        print(result.metrics["val_loss"], result.best_path)
    """
    parts = build_run(parse_options(**locals()), parse_trainer_flags(trainer_flags))
    with rng.left_as_found():
        return fit_with(parts, module, train, val)


def parse_fit_options(
    run_dir: str | Path, given: Mapping[str, Any], also_known: Iterable[str] = ()
) -> tuple[Options, dict[str, Any]]:
    """Parse `fit`'s keywords into options and Trainer flags, for a caller that passes them on."""
    arguments = inspect.signature(fit).bind(None, None, run_dir=run_dir, **given)
    arguments.apply_defaults()
    return parse_options(**arguments.arguments), parse_trainer_flags(arguments.arguments["trainer_flags"], also_known)


def fit_with(parts: RunParts, module: LightningModule, train: Any, val: Any = None) -> Result:
    """Do the work of `fit` with what `build_run` has made."""
    module = as_lightning_module(module)
    data = data_arguments(module, train, val)
    with noise.held_back():
        result = attempts.in_own_folder(parts, module, train, val, lambda: _fit_in_folder(parts, module, train, data))
    first_rank.wait_for(parts.trainer)
    return result


def _fit_in_folder(parts: RunParts, module: LightningModule, train: Any, data: dict[str, Any]) -> Result:
    trainer, folder = parts
    finished_by = folder.reason_to_stay_finished() if folder.record.kept else None
    if finished_by and end_hooks.are_owed(parts, module):
        finished_by, folder.owes_end_hooks = None, True
    if finished_by is None or folder.can_examine_finished():  # A finished run's loop only compares, and returns.
        try:
            with (
                signals.passed_on_to_ranks(trainer),
                _only_comparing(parts, module) if finished_by else contextlib.nullcontext(),
            ):
                trainer.fit(module, **data)
        finally:
            trainer.ckpt_path, folder.owes_end_hooks = None, False
        if folder.is_trial:
            return Result(scalar_metrics(trainer), None, None, "max_steps", trainer, run_dir=folder.path)
        if finished_by:
            folder.find_start(known_damaged=folder.record.damaged)
        else:
            folder.reload_record()
    if finished_by:
        messages.info(f"The run in {folder.path} is finished ({finished_by}). Loading its final weights.")
        ending.take_up_finished(parts, module, train)
        trainer.ckpt_path, trainer.should_stop = None, False
    return ending.finish(parts, module, finished_by)


@contextlib.contextmanager
def _only_comparing(parts: RunParts, module: LightningModule) -> Iterator[None]:
    """A finished run needs no sanity check, and a hook may have left weights out of its checkpoints."""
    with lightning.loading_loosely(module), lightning.overriding(parts.trainer, num_sanity_val_steps=0):
        yield


def data_arguments(module: LightningModule, train: Any, val: Any) -> dict[str, Any]:
    """Check the data, and return it as keywords for `Trainer.fit`."""
    refuse_other_package(train, "train")
    if isinstance(train, LightningDataModule):
        if val is not None:
            raise ValueError("val: train is a DataModule, so the validation data belongs in that.")
        if isinstance(train, DataModule):
            train.require("train")
        return {"datamodule": train}
    if train is None and not is_overridden("train_dataloader", module):
        raise ValueError("train: expected a DataModule or a DataLoader, got None. The module has no train_dataloader.")
    refuse_columns((train, val), "train and val")
    for name, given in (("train", train), ("val", val)):
        refuse_columns(given, name)
        loaders = given.flattened if isinstance(given, CombinedLoader) else given
        if isinstance(loaders, list | tuple):
            for loader in loaders:
                _check_loader(loader, name, is_in_list=True)
        else:
            _check_loader(given, name, is_in_list=False)
    return {"train_dataloaders": train, "val_dataloaders": val}


def _check_loader(loader: object, name: str, *, is_in_list: bool) -> None:
    if several([loader]) and not isinstance(loader, IterableDataset):
        raise ValueError(f"{name}: got a dataset. Pass fulmen.DataModule(train, val), or a DataLoader.")
    members = [field for _, field in fields_of(loader)] or [loader]
    if is_in_list and any(is_array(member) or hasattr(member, "num_nodes") for member in members):
        raise ValueError(
            f"{name}: a list is taken for several loaders, and this one holds a {type(loader).__name__}. For ready "
            "batches, pass DataLoader(batches, batch_size=None); for samples, fulmen.DataModule(samples)."
        )
    try:
        is_empty = sized_len(loader) == 0
    except (ValueError, RuntimeError, AttributeError) as error:
        raise ValueError(
            f"{name}: the loader's len() fails ({error}). Make its sampler's __len__ return the number of batches, "
            "or raise TypeError if that is unknown."
        ) from error
    if is_empty:
        raise ValueError(f"{name}: the loader has no batch. Check the data, and batch_size with drop_last.")
