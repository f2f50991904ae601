"""This file defines `explain`, which runs one update of a run again and reports on it."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import Precision

from fulmen._support import config, lightning, messages, rng
from fulmen.engine.engine import engine_for
from fulmen.engine.plain_module import as_lightning_module, take_any_module
from fulmen.explaining.comparing import report_of
from fulmen.explaining.replay import LEFT_OUT, NoLogger, NoSaver, Reached, ReadOnly, Replay
from fulmen.explaining.start import InitialWeights, cannot_reach, find_start, set_modes
from fulmen.run import noise
from fulmen.run.evidence.undoing import Undo
from fulmen.run.fit import data_arguments, parse_fit_options
from fulmen.run.folder import RunFolder
from fulmen.run.trainer import as_list, validation_flags
from fulmen.run_folder import updates
from fulmen.run_folder.incidents import UpdateReport, read_incidents
from fulmen.run_folder.status import Status, read_config, read_status
from fulmen.run_folder.storage import Storage

_FROM_THE_RUN = ("validate_every", "save_frozen", "micro_batch_size", "on_nonfinite")
_OF_ONE_PROCESS: dict[str, Any] = {"devices": 1, "num_nodes": 1, "strategy": "auto", "sync_batchnorm": False}
_QUIET: dict[str, Any] = {"max_time": None, "profiler": None, "num_sanity_val_steps": 0}
_QUIET |= dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def explain(
    module: LightningModule, data: Any = None, *, run_dir: str | Path, step: int, val: Any = None, **fit_options: Any
) -> UpdateReport:
    """Run one update of a run again, in this process, and print which samples and which layer stand out in it.

    It trains from the nearest checkpoint before the update, or from the start if the module has the run's initial
    weights. Otherwise an error names the earliest step that can be explained. The folder, the module and the callbacks
    are left as they were. It returns a report, whose fields `help(report)` describes.

    The update has the run's own bits if the run had one process, or `global_batch_size` and `deterministic=True`. For
    other runs on several ranks, it has the same samples and dropout masks, and values that agree to rounding. There it
    refuses manual optimization, `Rollouts`, and a loader that shares the data out itself. On another kind of device it
    has the same samples, with other random numbers.

    Args:
        module: The run's module, as the script builds it.
        data: The run's DataModule or training loader. None takes the module's own loaders. Keep a plain loader's
            `num_workers`, on which its shuffled order depends.
        run_dir: The run's folder. The run may be finished, stopped or still going.
        step: `global_step` before the update, as in `Run.updates` and in the run's warnings.
        val: The run's validation loaders, if `data` is a loader and validation steers training, as by a plateau.
        **fit_options: As for `fulmen.fit`. Give the `callbacks` and `plugins`; the run's folder has the others.
            Callbacks that only save, stop or report are left out, and your own are called.

    Example:
        updates = fulmen.Run("runs/a").updates
        report = fulmen.explain(module, data, run_dir="runs/a", step=updates.step[updates.loss.argmax()])
        print(report.blamed, report.layer)
    """
    module, path = as_lightning_module(module), config.folder(run_dir, "run_dir")
    arguments, storage = data_arguments(module, data, val), Storage(path)
    described, rows = read_config(storage)["fulmen"], updates.parse(storage.read(updates.UPDATES))
    step = _checked_step(step, rows, read_status(storage))
    options, flags = parse_fit_options(path, _options_of_run(described, fit_options) | fit_options)
    start = find_start(path, step, described)
    folder = RunFolder(options)
    folder.record, folder.start, folder.is_branching = start.record, start.checkpoint, start.is_parents
    ranks = [one.get("devices", 1) for one in described.get("stretches", ()) if one["from_step"] <= step][-1:] or [1]
    first = next(((row["loss"], row["grad_norm"]) for row in rows[:1] if not row["number"]), None)
    replay = Replay(folder, step, ranks[0], first)
    if start.checkpoint is None:
        refusal = cannot_reach(path, step, "this module does not have the weights that the run began with")
        replay.initial_weights = InitialWeights(module, start.record, refusal)

    messages.info(f"Training from step {start.step} to step {step} again, without writing anything.")
    with (
        rng.left_as_found(),
        noise.silenced(),
        _arithmetic(start.record.threads),
        tempfile.TemporaryDirectory() as root,
    ):
        trainer = _trainer(replay, flags | validation_flags(options), root)
        with _left_as_found(trainer, module, [data, val]):
            set_modes(module, start.record)
            try:
                trainer.fit(module, ckpt_path=start.checkpoint, **arguments)
            except Reached:
                pass
            except Exception:  # The run itself may have ended with this error.
                if not (replay.findings and (replay.row or replay.findings.worst.error)):
                    raise
    report = report_of(replay, step, rows, read_incidents(storage))
    print(report)
    return report


def _checked_step(given: Any, rows: np.ndarray, status: Status) -> int:
    """Return the step at which the update begins. One that has failed follows the last that the run has recorded."""
    step = config.whole_number(given.item() if isinstance(given, np.generic) else given, "step", minimum=0)
    if not len(rows):
        return step
    stride = rows["step"][-1] - rows["step"][-2] if len(rows) > 1 else 1
    last = max(rows["step"][-1] + stride, status.step)
    if step >= last and status.state == "finished":
        raise ValueError(f"step: the run's last update is at step {rows['step'][-1]}, so it has none at step {step}.")
    if step > last:
        raise ValueError(f"step: the run has come only as far as step {last}, and so has no update at step {step}.")
    is_within = rows["step"][0] <= step < last  # Under manual optimization, an update may take several steps.
    return int(rows["step"][rows["step"] <= step][-1]) if is_within else step


def _options_of_run(described: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return the options and flags that config.yaml has. Whatever device the run had, this machine's will do."""
    found = {name: described[name] for name in _FROM_THE_RUN if name in described}
    flags = {name: value for name, value in described.get("trainer", {}).items() if name not in _QUIET}
    if flags.get("accelerator") != "cpu":
        flags.pop("accelerator", None)
    if any(isinstance(plugin, Precision) for plugin in as_list(given.get("plugins"))):
        flags.pop("precision", None)
    return {name: value for name, value in flags.items() if name != "enable_checkpointing"} | found


def _trainer(replay: Replay, flags: dict[str, Any], root: str) -> Trainer:
    own: dict[str, Any] = {
        "enable_checkpointing": True,
        "callbacks": [
            replay,
            NoSaver(root),
            *(one for one in as_list(flags.get("callbacks")) if not isinstance(one, LEFT_OUT)),
        ],
        "plugins": [ReadOnly(), *(one for one in as_list(flags.get("plugins")) if isinstance(one, Precision))],
        "logger": NoLogger(root),
        "default_root_dir": root,
    }
    trainer = Trainer(**{"inference_mode": False, **flags, **_OF_ONE_PROCESS, **_QUIET, **own})
    take_any_module(trainer)
    return trainer


@contextlib.contextmanager
def _arithmetic(threads: list[int]) -> Iterator[None]:
    """Give torch the run's number of threads during the block, and undo a Trainer's settings after it."""
    before, is_deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.set_num_threads(threads[-1] if threads else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        torch.use_deterministic_algorithms(is_deterministic, warn_only=warns_only)


@contextlib.contextmanager
def _left_as_found(trainer: Trainer, module: LightningModule, data: list[Any]) -> Iterator[None]:
    """Afterwards the module, the callbacks and the data are as they were, on their device and in their dtype."""
    callbacks = [one for one in lightning.callbacks_of(trainer) if not isinstance(one, Replay)]
    undo = Undo(trainer, module, callbacks, [one for one in data if one is not None])
    parameters = [(one, one.data, one.grad) for one in module.parameters() if not torch.nn.parameter.is_lazy(one)]
    engine = engine_for(module, trainer)
    parts = [(one, dict(vars(one))) for one in (engine, engine.adapter)]
    module.zero_grad()
    try:
        yield
    finally:
        for parameter, values, _ in parameters:
            parameter.grad, parameter.data = None, values
        undo.apply()
        for parameter, _, gradient in parameters:
            parameter.grad = gradient
        for part, attributes in parts:
            vars(part).update(attributes)
