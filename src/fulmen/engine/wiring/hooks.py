"""What fulmen adds around a Module's own hooks, whether or not a subclass overrides them.

Most events reach the engine through `driver.py`. These are the ones that no callback can serve: they have a
result, or must come after every callback and after the user's own code.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.model_helpers import is_overridden

from fulmen._support import config, lightning
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint import weights
from fulmen.checkpoint.snapshot import loadable_settings, on_cpu
from fulmen.checkpoint.writer import CheckpointWriter
from fulmen.engine.engine import Engine
from fulmen.engine.parallel import fsdp_checkpoints
from fulmen.engine.parallel.strategies import check_strategy
from fulmen.engine.resume import saved_training
from fulmen.engine.wiring.driver import Driver, is_real_validation
from fulmen.engine.wiring.stock import StepCheckpoints, saves_within_epochs, start_posing

Own = Callable[[], Any]  # The module's own hook, with its arguments bound.
_NEVER_CALLED = {
    "optimizer_step": "on_before_optimizer_step",
    "optimizer_zero_grad": "on_before_zero_grad",
    "configure_gradient_clipping": "gradient_clip_val in optim, or on_before_optimizer_step",
}


def configure_callbacks(engine: Engine, own: Own) -> Any:
    module = engine.module
    trainer: Any = lightning.attached_trainer(module)
    returned = own()
    if trainer is None:
        return returned
    check_strategy(trainer)
    module._check_settings()
    for hook, instead in _NEVER_CALLED.items():
        if is_overridden(hook, module, LightningModule):
            raise ValueError(f"{type(module).__name__}.{hook} would never be called. Use {instead}.")
    if "manual_backward" in inspect.unwrap(type(module).training_step).__code__.co_names:
        raise ValueError(f"{type(module).__name__}.training_step does its own backward. Return the loss from forward.")
    added: list[Callback] = list(returned) if isinstance(returned, Sequence) else [returned] if returned else []
    others = [callback for callback in trainer.callbacks if not isinstance(callback, Driver | StepCheckpoints)]
    mender = [StepCheckpoints()] if any(map(saves_within_epochs, [*others, *added])) else []
    # Not returned: Lightning would put them last, and announce each replacement on a second run.
    trainer.callbacks = sorted([Driver(), *others, *mender], key=_turn)
    start_posing(trainer, module)
    return returned


def _turn(callback: Callback) -> tuple[bool, int]:
    """Savers come last, as Lightning has them. Ours that log come before whoever might read their values."""
    return isinstance(callback, Checkpoint), getattr(callback, "_fulmen_turn", 0)


def configure_optimizers(engine: Engine, own: Own) -> Any:
    trainer = lightning.attached_trainer(engine.module)
    is_starting = (
        trainer is not None
        and (trainer.state.fn, trainer.state.status) == ("fit", "running")
        and engine.training is None
    )
    return engine.prepare_training(own) if is_starting else own()


def on_train_start(engine: Engine, own: Own) -> None:
    own()
    engine.module.callbacks_modules.unclaimed.clear()  # They belong to weights that are about to change.
    engine.take_random_state_back()  # That of a checkpoint, if the run resumes.
    if engine.position:
        _guard_random_state(engine)


def on_train_batch_end(engine: Engine, own: Own) -> None:
    own()
    _guard_random_state(engine)


def _guard_random_state(engine: Engine) -> None:
    """Lightning opens the validation loader, which draws a seed, before any validation hook."""
    if engine.validates and lightning.validation_may_follow(engine.module.trainer):
        engine.set_random_state_aside()


def on_validation_end(engine: Engine, own: Own) -> None:
    own()
    if is_real_validation(engine.module.trainer):
        engine.take_random_state_back()


def on_train_epoch_end(engine: Engine, own: Own) -> None:
    own()
    if engine.training and engine.position and engine.position.epoch_is_closed:
        is_new = functools.partial(engine.moments.is_read_after_epoch, trainer=engine.module.trainer)
        engine.training.schedules.report_to_plateaus(is_new)


def on_save_checkpoint(engine: Engine, own: Own, checkpoint: dict[str, Any]) -> None:
    trainer = lightning.attached_trainer(engine.module)
    part = checkpoint_format.part_to_fill(checkpoint)
    if engine.training and engine.has_begun and engine.training.trainer is trainer and "optimizer_states" in checkpoint:
        part["training"] = saved_training.save(engine, engine.training)
        if engine.position:
            engine.position.write_into(checkpoint["loops"]["fit_loop"])
    if trainer and fsdp_checkpoints.is_sharding(trainer):
        fsdp_checkpoints.finish_saving(trainer, checkpoint)
    own()
    checkpoint["state_dict"] = weights.without_compile_wrappers(checkpoint["state_dict"])
    if "hyper_parameters" in checkpoint:
        checkpoint["hyper_parameters"] = config.plain(checkpoint["hyper_parameters"])
        checkpoint.pop("hparams_type", None)
    for key in {"optimizer_states", "lr_schedulers", checkpoint_format.KEY} & checkpoint.keys():
        checkpoint[key] = loadable_settings(checkpoint[key])
    strategy = trainer and trainer.strategy
    if not (strategy and (lightning.saves_shards(strategy) or isinstance(strategy.checkpoint_io, CheckpointWriter))):
        checkpoint.update(on_cpu(checkpoint))


def on_load_checkpoint(engine: Engine, own: Own, checkpoint: dict[str, Any]) -> None:
    if not checkpoint_format.own_part(checkpoint):
        lightning.count_steps_as_manual(checkpoint)
    own()
    module, trainer = engine.module, lightning.attached_trainer(engine.module)
    checkpoint["state_dict"] = weights.fitted_to(module, checkpoint["state_dict"], strict=module.strict_loading)
    if trainer is not None and trainer.state.fn == "fit":
        engine.loaded = checkpoint
    if trainer is not None and fsdp_checkpoints.is_sharding(trainer):  # It comes after the optimizers are built.
        fsdp_checkpoints.load_weights(module, checkpoint["state_dict"], strict=module.strict_loading)
        if engine.loaded:
            engine.fit_optimizer_states()
            fsdp_checkpoints.load_optimizers(trainer.optimizers, checkpoint["optimizer_states"])


_AROUND: dict[str, Callable[..., Any]] = {
    hook.__name__: hook
    for hook in (
        *(configure_callbacks, configure_optimizers, on_train_start, on_train_batch_end),
        *(on_validation_end, on_train_epoch_end, on_save_checkpoint, on_load_checkpoint),
    )
}


def install(cls: type) -> None:
    """Wrap the class's hooks, its own or inherited ones."""
    for name, around in _AROUND.items():
        method = getattr(cls, name)
        if getattr(method, "_wrapper", None) is not method:
            setattr(cls, name, _wrapped(method, name, around))


def _wrapped(method: Callable[..., Any], name: str, around: Callable[..., Any]) -> Callable[..., Any]:
    takes_checkpoint = name.endswith("_checkpoint")

    @functools.wraps(method)
    def hook(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = functools.partial(method, self, *args, **kwargs)
        if getattr(type(self), name) is not hook:  # Reached through `super()`: the outermost wrapper acts.
            return own()
        return around(self._engine, own, *args, **kwargs) if takes_checkpoint else around(self._engine, own)

    hook._wrapper = hook  # type: ignore[attr-defined]
    return hook
