"""This file tells MLflow of a run that stops and resumes.

It would take the stop for a failure, and refuse changed parameters.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import MLFlowLogger

from fulmen._support import lightning


def allow_changed_parameters(trainer: Trainer, undo: contextlib.ExitStack) -> None:
    """Keep MLflow loggers from failing on hyperparameters that have changed, until `undo` closes."""
    if not trainer.is_global_zero:
        return
    for logger in trainer.loggers:
        if isinstance(logger, MLFlowLogger):
            log = functools.partial(_log_new, logger, logger.log_hyperparams)
            undo.enter_context(lightning.overriding(logger, log_hyperparams=log))


def end_as_killed(trainer: Trainer) -> None:
    """Have the loggers end their runs as "KILLED". Lightning ends them as "failed" after any exit."""
    for logger in trainer.loggers:
        if isinstance(logger, MLFlowLogger):
            vars(logger)["finalize"] = functools.partial(_finalize_once, logger)


def _finalize_once(logger: MLFlowLogger, _status: str) -> None:
    del vars(logger)["finalize"]
    logger.finalize("KILLED")


def _log_new(logger: MLFlowLogger, log: Callable[[dict[str, Any]], None], params: Any) -> None:
    """Log the parameters that MLflow does not have yet. A changed value becomes a tag, "now/<name>"."""
    known, given = logger.experiment.get_run(logger.run_id).data.params, lightning.as_logged(params)
    log({name: value for name, value in given.items() if name not in known})
    for name in given.keys() & known.keys():
        if (text := str(given[name])[:250]) != known[name]:  # Lightning cuts them there.
            logger.experiment.set_tag(logger.run_id, f"now/{name}", text)
