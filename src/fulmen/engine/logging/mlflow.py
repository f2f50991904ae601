"""MLflow refuses a parameter that it has with another value, as it may after a resume."""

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


def _log_new(logger: MLFlowLogger, log: Callable[[dict[str, Any]], None], params: Any) -> None:
    """Log the parameters that MLflow does not have yet. A changed value becomes a tag, "now/<name>"."""
    known, given = logger.experiment.get_run(logger.run_id).data.params, lightning.as_logged(params)
    log({name: value for name, value in given.items() if name not in known})
    for name in given.keys() & known.keys():
        if (text := str(given[name])[:250]) != known[name]:  # Lightning cuts them there.
            logger.experiment.set_tag(logger.run_id, f"now/{name}", text)
