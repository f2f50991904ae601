"""This file defines `fit`, which trains, goes on training, or finds that there is nothing left to train."""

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

    The module ends with the final weights, which are also in `run_dir / "model.safetensors"`. They are the best ones by
    `monitor`, or else the last, and with `EMA(source)` the average of that moment. Without a `monitor`, weights that
    `on_train_end` sets are final, as with `StochasticWeightAveraging`; those are in no checkpoint.

    With `monitor` or `validate_every`, a run that ends between two validations validates once more, so that its last
    weights can be the best. Patience, plateaus and listeners do not see that score. So a run that gets a higher limit
    or `patience` goes on from its last weights as if it had never ended.

    Args:
        module: Any LightningModule, such as a `fulmen.Module`.
        train: A DataModule of any kind, or a loader. None takes the module's own `train_dataloader`.
        val: A validation loader or a list of them, if `train` is a loader.
        run_dir: A local or mounted folder with a path in UTF-8, for checkpoints, logs and the final weights. A folder
            that another run is using is refused. Default: runs/<the script's name>, or a folder beside it for each new
            experiment.
        seed: All randomness from here on follows from it, so it does not cover networks that were built before the
            call. None takes torch's current seed, and a resumed run keeps its own. The generators are left as they
            were.
        monitor: A logged value, which is read after each validation, or each epoch for a training value. The weights at
            its best are the final ones. If their checkpoint is gone or damaged, the call is refused unless `on_change`
            is "warn".
        mode: "min" or "max". None minimises a loss, and follows a declared metric's `higher_is_better`.
        patience: The run stops after this many readings of `monitor` without a gain. A score that recovers before
            `min_epochs` or `min_steps` lets it go on.
        save_every: Steps or a `timedelta` between checkpoints, besides those at each epoch's end and each new best.
            Default: 10 minutes.
        keep_last: How many checkpoints to keep besides the best. The default is 2, or what an earlier call asked for,
            and None keeps all. The best by an earlier `monitor`, and the last before a weight became NaN, stay too.
        resume_hparams: With "checkpoint", changed optimizer settings are another experiment, and under
            `on_change="warn"` the saved ones hold. With "config", the run goes on with the new ones, at the rate that
            they would give here. Moments, counters and a plateau's cuts stay. Other optimizers or parameters are
            refused.
        sharded_checkpoints: Under FSDP2, write folders of shards in place of single files.
        config: Any mapping that describes the run. It is saved, sent to the loggers, and compared at a resume. Texts
            from `${oc.env:NAME}` stay unresolved.
        validate_every: Steps between validations, counted across epochs, in place of those at epochs' ends.
        on_change: What happens if the folder's run is another experiment. "error", the default with a `run_dir`, lists
            the differences and writes nothing. "new", the default without one, takes the folder beside it that has this
            experiment (runs/a-2, runs/a-3, ...), or starts the first free one; each folder that it has to try calls
            your `setup` hooks again. "overwrite" deletes fulmen's files in the folder and its mirror, and starts again.
            "warn" goes on with that run, and lists the differences. Under "new", a higher limit is another experiment
            if a schedule's length follows from it.
        branch_from: A checkpoint, also one of Lightning's, or a run's folder for its newest. A new `run_dir` goes on
            from its weights, optimizer moments, steps, seed and place in the data, so limits count from the parent's
            first step. The optimizers' settings and schedules are this call's, as if it had had them from the start,
            but their types must stay. The best score, patience and `max_time` start afresh. Data of another size, or
            with other shards or another sampler, starts at its beginning. A `Mixture` keeps its place in each source
            that stays.
        save_frozen: False leaves out of all files the parameters that are frozen and still as the run found them. The
            script must build them again with the same values, which fingerprints check. If one first changes while it
            is frozen and after the best checkpoint, it cannot be put back, so `fit` writes its files and raises.
        mirror: A folder or an fsspec URL. The run is copied there as it goes, and fetched from there if need be.
        micro_batch_size, on_nonfinite: As for `fulmen.Module`, but for any module. If a Module has them too, the values
            must agree. `on_nonfinite` defaults to "skip".
        stall_timeout: Seconds without progress after which the log says where each rank is, or infinity for never.
            Default: 5 minutes, or ten times the run's longest pause so far. The first update and the first validation
            batch may take ten times as long, and the time in `torch.compile` does not count.
        **trainer_flags: These go to `lightning.Trainer`. `max_time` also takes seconds, and `inference_mode` and
            `enable_model_summary` default to False. Under torchrun, `devices` and `num_nodes` default to the
            launcher's. Your callbacks, plugins and loggers are added to fulmen's own, and `logger=False` turns all
            loggers off. A `ModelCheckpoint` without `dirpath` writes to `run_dir / "more_checkpoints"`. A resumed run
            goes on in the same W&B or MLflow run unless the logger has an id, and `log_model` uploads its checkpoints.
            MLflow refuses a parameter with a new value, so that becomes the tag `now/<name>`.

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
    """Set a finished run up for its comparison. It needs no sanity check, and its checkpoints may lack weights."""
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
