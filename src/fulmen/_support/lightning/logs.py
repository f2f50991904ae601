"""This file reaches the values of `self.log`, and the loggers."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from lightning.fabric.utilities.logger import _convert_params, _flatten_dict
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.trainer.connectors.logger_connector.fx_validator import _FxValidator
from torchmetrics import Metric

from fulmen._support.lightning.overrides import overriding
from fulmen._support.lightning.trainer import attached_trainer, evaluation_loop_of

CURRENT_HOOK = "_current_fx_name"  # Set dozens of times a step, where `nn.Module.__setattr__` is too slow.


_LOG_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")


def logs_at(trainer: Trainer, steps_done: int) -> bool:
    """Say whether the update that brings `global_step` to this count is a logging step."""
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return every > 0 and steps_done % every == 0


def can_log(module: LightningModule) -> bool:
    """Say whether `self.log` may be called. It raises in predict and between runs."""
    trainer = attached_trainer(module)
    is_logging_stage = trainer is not None and (trainer.training or trainer.evaluating or trainer.sanity_checking)
    return is_logging_stage and module._current_fx_name is not None


def send_to_loggers(trainer: Trainer, values: Mapping[str, Any]) -> None:
    """Write one row at Lightning's own x. `self.log` costs more per key than a small model's whole step."""
    trainer._logger_connector.log_metrics(dict(values))


def add_evaluation_results(trainer: Trainer, per_loader: list[dict[str, torch.Tensor]]) -> None:
    """Report each loader's values under that loader. Those logged at an epoch's end would stand under all."""
    outputs = evaluation_loop_of(trainer)._logged_outputs
    outputs.extend({} for _ in range(len(per_loader) - len(outputs)))
    for output, values in zip(outputs, per_loader, strict=False):
        output.update(values)


def has_tracker_run(logger: Logger) -> bool:
    """Say whether the user has given a W&B or MLflow logger a run, or has opened one."""
    attributes = vars(logger)
    return any(attributes.get(name) is not None for name in ("_id", "_experiment", "_run_id"))


def point_tracker_at(logger: Logger, run_id: str | None) -> None:
    """Have a W&B or MLflow logger go on with this run when it is next used, or start one. It ends any that is open."""
    attributes = vars(logger)
    if "_wandb_init" not in attributes:
        attributes.update(_run_id=run_id, _initialized=False)
        return
    if attributes["_experiment"] is not None:
        attributes["_experiment"].finish()
    attributes["_wandb_init"]["id"] = run_id
    attributes.update(_id=run_id, _experiment=None)


def logged_checkpoints(logger: Logger) -> bool | str:
    """Return a tracker's `log_model`."""
    return vars(logger).get("_log_model", False)


def as_logged(params: Any) -> dict[str, Any]:
    """Return hyperparameters under the names that Lightning's loggers give them."""
    return _flatten_dict(_convert_params(params))


class InHook:
    """Inside this context, `self.log` takes its defaults from the named hook."""

    def __init__(self, module: LightningModule, hook: str) -> None:
        self.attributes, self.hook = vars(module), hook

    def __enter__(self) -> None:
        self.outer, self.attributes[CURRENT_HOOK] = self.attributes[CURRENT_HOOK], self.hook

    def __exit__(self, *_: object) -> None:
        self.attributes[CURRENT_HOOK] = self.outer


def forget_experiment(logger: Logger) -> None:
    """Have a logger open a new one at its next use."""
    vars(logger)["_experiment"] = None


def begin_train_batch(trainer: Trainer, batch: Any) -> None:
    """Do what the connector's `on_batch_start` does, without its search for the running loop."""
    connector, results = trainer._logger_connector, trainer.fit_loop.epoch_loop._results
    connector._first_loop_iter = connector._first_loop_iter is None
    results.batch, results.batch_size, results.dataloader_idx = batch, None, None


def end_train_batch(trainer: Trainer, *, writes_row: bool) -> None:
    results = trainer.fit_loop.epoch_loop._results
    if not results:  # Nothing has called `self.log`.
        results.batch = None
        return
    _spare_moves(results.values())
    trainer._logger_connector.on_batch_end()
    if writes_row:
        trainer._logger_connector.update_train_step_metrics()


def _spare_moves(results: Iterable[Any]) -> None:
    """Have the sums of the names logged so far move only when a value comes from another device.

    At each `self.log`, Lightning walks all attributes of the name's sum to move them, which is most of the call's time.
    """
    for result in results:
        if result.is_tensor and "to" not in vars(result):
            vars(result)["to"] = functools.partial(_move_if_elsewhere, result)


def _move_if_elsewhere(result: Any, device: torch.device | str, **options: Any) -> Any:
    return result if result.value.device == device else type(result).to(result, device, **options)


def end_train_batches(trainer: Trainer) -> None:
    """Tell Lightning that the epoch's batches are over, so that it shows the epoch's values from now on."""
    trainer._logger_connector.epoch_end_reached()
    trainer.fit_loop.epoch_progress.increment_processed()


def log_train_epoch(trainer: Trainer) -> None:
    connector = trainer._logger_connector
    connector.on_epoch_end()
    connector.log_metrics(connector.metrics["log"])


def forget_train_epoch(trainer: Trainer) -> None:
    trainer._logger_connector.reset_results()


def logged_metrics(trainer: Trainer) -> list[Metric]:
    """Return the torchmetrics that `self.log` has been given in this epoch's training."""
    return [one.value for one in trainer.fit_loop.epoch_loop._results.values() if not (one.is_tensor or one.has_reset)]


def read_epoch_sums(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """Return each name's `value` and `weight` so far, and the `options` that log it. A metric has its own state."""
    sums = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        meta = result.meta
        if result.has_reset or not (meta.on_epoch or not result.is_tensor):
            continue
        options = {name: getattr(meta, name) for name in _LOG_OPTIONS}
        options |= {"reduce_fx": meta.reduce_fx.__name__, "sync_dist": meta.sync.should and meta.sync.group is None}
        value, weight = result.value if result.is_tensor else None, getattr(result, "cumulated_batch_size", 0)
        sums[key] = {"options": options, "value": value, "weight": weight}
    return sums


def write_epoch_sums(trainer: Trainer, sums: Mapping[str, Mapping[str, Any]]) -> None:
    """Put the epoch's sums back to what `read_epoch_sums` has given, where they are no longer finite."""
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        if result.is_tensor and result.meta.on_epoch and not result.value.isfinite().all():
            saved = sums.get(key) or {}
            result.value = torch.zeros_like(result.value) if saved.get("value") is None else saved["value"].clone()
            if result.meta.is_mean_reduction:
                result.cumulated_batch_size = torch.as_tensor(saved.get("weight", 0), device=result.value.device)


@contextlib.contextmanager
def continuing_epoch_sums(trainer: Trainer, waiting: dict[str, dict[str, Any]]) -> Iterator[None]:
    """Start each name's sum from the one in `waiting`, and remove it there, when the name is next logged."""
    results = trainer.fit_loop.epoch_loop._results

    def update_metrics(key: str, value: Any, batch_size: int) -> None:
        if (saved := waiting.pop(key, None)) and saved["value"] is not None:
            results[key].value = saved["value"].to(value.device)
            if results[key].meta.is_mean_reduction:
                results[key].cumulated_batch_size = torch.as_tensor(saved["weight"], device=value.device)
        type(results).update_metrics(results, key, value, batch_size)

    with overriding(results, update_metrics=update_metrics):
        yield


def log_nothing(trainer: Trainer, saved: Mapping[str, Any]) -> None:
    """Log a value that changes no sum, with the options of one of `read_epoch_sums` or `unsynced_sums`."""
    module, options = trainer.lightning_module, saved["options"]
    if options["metric_attribute"]:
        value: Any = module.get_submodule(options["metric_attribute"])
    else:
        value = torch.tensor({"max": -math.inf, "min": math.inf}.get(options["reduce_fx"], 0.0), device=module.device)
    results = trainer._results if "loader" in saved else trainer.fit_loop.epoch_loop._results
    assert results is not None
    with overriding(results, dataloader_idx=saved.get("loader", results.dataloader_idx)):
        results.log(value=value, batch_size=0, sync_dist_fn=trainer.strategy.reduce, **options)


def logs_on_step(module: LightningModule, on_step: bool | None) -> bool:
    """Say whether a call of `self.log` in the current hook has a value for each step."""
    defaults = _FxValidator.functions.get(getattr(module, CURRENT_HOOK) or "")
    return bool(on_step if on_step is not None else defaults and defaults["default_on_step"])


def unsynced_sums(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """Describe each epoch sum in the running loop that is this rank's own, as `read_epoch_sums` does."""
    sums = {}
    for key, result in (trainer._results or {}).items():
        meta = result.meta
        if (
            result.is_tensor
            and meta.on_epoch
            and not (result.has_reset or meta.sync.should or meta.sync.rank_zero_only)
        ):
            options = {name: getattr(meta, name) for name in _LOG_OPTIONS} | {"reduce_fx": meta.reduce_fx.__name__}
            weight = float(getattr(result, "cumulated_batch_size", 0))
            sums[key] = {
                "options": options,
                "value": float(result.value),
                "weight": weight,
                "loader": meta.dataloader_idx,
            }
    return sums


def set_epoch_values(trainer: Trainer, values: Mapping[str, float]) -> None:
    """Give these of `unsynced_sums` their results, which hold until the name is logged again."""
    for key, value in values.items():
        result = trainer._results[key]  # type: ignore[index]
        result._computed = result.value.new_tensor(value)
    if trainer.training or not values:
        return
    loop = evaluation_loop_of(trainer)  # It has read each loader's values when that loader ended.
    for number in {trainer._results[key].meta.dataloader_idx for key in values} - {None}:  # type: ignore[index]
        with overriding(loop._results, dataloader_idx=number):
            shown = trainer._logger_connector.update_eval_epoch_metrics()
        if number < len(loop._logged_outputs):
            loop._logged_outputs[number].update(shown)
