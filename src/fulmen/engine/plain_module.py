"""This file lets a Trainer run any LightningModule through fulmen's engine.

A `fulmen.Module` brings the engine along, in its class. For any other module, the same few hooks are set on the
instance when a run starts, and removed when it ends.
"""

import functools
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.compile import from_compiled
from lightning.pytorch.utilities.model_helpers import is_overridden

from fulmen._support import lightning
from fulmen.checkpoint import portable
from fulmen.engine import module_hooks
from fulmen.engine.base import ModuleBase
from fulmen.engine.engine import Engine, engine_for


def take_any_module(trainer: Trainer) -> None:
    """Have this Trainer join fulmen's engine to whichever module it is given."""
    lightning.call_before_each_run(trainer, _join)


def _join(trainer: Trainer) -> None:
    module = trainer.lightning_module
    if isinstance(module, ModuleBase):
        return
    engine = engine_for(module, trainer)
    engine.until_run_ends.close()  # A run that failed before any callback was called has left it open.
    stand_ins = {name: module_hooks.around(engine, name, getattr(module, name)) for name in module_hooks.WRAPPED}
    if not is_overridden("configure_optimizers", module):  # Lightning is to say that it is missing.
        del stand_ins["configure_optimizers"]
    if not is_overridden("configure_model", module):  # Callbacks look for an override in `setup`, and warn of it.
        stand_ins["setup"] = functools.partial(_set_up, engine, module.setup, stand_ins.pop("configure_model"))
    log = functools.update_wrapper(functools.partial(engine.log, module.log), module.log)
    engine.until_run_ends.enter_context(lightning.standing_in(module, log=log, **stand_ins))
    load = functools.partial(_load_checkpoint, trainer.strategy.load_checkpoint)
    engine.until_run_ends.enter_context(lightning.overriding(trainer.strategy, load_checkpoint=load))


def _set_up(engine: Engine, own: Callable[..., None], configure_model: Callable[[], None], stage: str) -> None:
    own(stage=stage)
    engine.until_run_ends.enter_context(lightning.standing_in(engine.module, configure_model=configure_model))


def _load_checkpoint(load: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
    with portable.leaving_sealed():
        return load(*args, **kwargs)


def as_lightning_module(given: Any) -> LightningModule:
    """Return the module that was given, also from inside `torch.compile`. Refuse anything else."""
    if isinstance(getattr(given, "_orig_mod", None), LightningModule):
        return from_compiled(given)
    refuse_other_package(given, "module")
    if not isinstance(given, LightningModule):
        raise ValueError(f"module: expected a LightningModule or a fulmen.Module, got {type(given).__name__}.")
    return given


def refuse_other_package(given: object, name: str) -> None:
    if any(kind.__module__.startswith("pytorch_lightning.") for kind in type(given).__mro__):
        raise ValueError(
            f"{name}: {type(given).__name__} is built on the pytorch_lightning package, whose classes Lightning's "
            "Trainer does not take. Change `import pytorch_lightning as pl` to `import lightning.pytorch as pl`."
        )
