"""This file holds what fulmen adds around a module's own hooks, whether or not a subclass overrides them.

Lightning calls these five outside the training loop. No callback can serve them: they have a result, or must come
after every callback and after the user's own code.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from fulmen._support import config, environment, lightning, secrets
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint import frozen, hparams, migrate, portable, weights
from fulmen.checkpoint.snapshot import loadable_settings, on_cpu
from fulmen.checkpoint.writer import CheckpointWriter
from fulmen.engine import keywords, lost_state, meta_weights
from fulmen.engine.attach import attach
from fulmen.engine.base import WORKING_DIR, ModuleBase
from fulmen.engine.engine import Engine, engine_of
from fulmen.engine.parallel import fsdp_checkpoints
from fulmen.engine.parallel.strategies import check_strategy

Own = Callable[[], Any]  # The module's own hook, with its arguments bound.


def configure_callbacks(engine: Engine, own: Own) -> Any:
    module, trainer, returned = engine.module, lightning.attached_trainer(engine.module), own()
    if trainer is None:
        return returned
    with contextlib.ExitStack() as if_refused:
        if_refused.callback(engine.until_run_ends.close)
        if_refused.callback(meta_weights.spare_from_teardown, module)
        check_strategy(trainer)
        keywords.check_trainer(trainer)
        for name in ("training_step", "validation_step", "test_step", "predict_step"):
            if "dataloader_iter" in inspect.signature(getattr(module, name) or len).parameters:
                raise ValueError(f"{type(module).__name__}.{name}: fulmen reads the loader. Take (batch, batch_idx).")
        engine.adapter.begin_run(trainer, engine.until_run_ends)
        attach(engine, trainer)
        if_refused.pop_all()
    return returned


def configure_model(engine: Engine, own: Own) -> None:
    engine.run.examiner.see_weights(is_last_look=False)
    engine.meta_weights.count_writes()
    own()
    engine.run.examiner.see_weights(is_last_look=True)
    engine.shard()
    engine.materialize()
    engine.run.examiner.see_placed_model()
    if engine.run.settings.frozen and engine.setup is None and (trainer := lightning.attached_trainer(engine.module)):
        layer = nn.BatchNorm1d(1, dtype=torch.float32)  # To see what a true precision will make of parameters.
        dtype = trainer.precision_plugin.convert_module(layer).weight.dtype
        engine.run.settings.frozen.note_start(None if dtype == torch.float32 else dtype)  # type: ignore[arg-type]


def configure_optimizers(engine: Engine, own: Own) -> Any:
    trainer = lightning.attached_trainer(engine.module)
    is_starting = (
        trainer is not None and (trainer.state.fn, trainer.state.status) == ("fit", "running") and engine.setup is None
    )
    return engine.prepare_training(own) if is_starting else own()


def on_save_checkpoint(engine: Engine, own: Own, checkpoint: dict[str, Any]) -> None:
    trainer = lightning.attached_trainer(engine.module)
    engine.save_into(checkpoint)
    own()
    checkpoint["state_dict"] = weights.without_compile_wrappers(checkpoint["state_dict"])
    if engine.run.settings.frozen:
        engine.run.settings.frozen.leave_out(checkpoint)
    if trainer and fsdp_checkpoints.is_sharding(trainer):
        fsdp_checkpoints.finish_saving(trainer, checkpoint)
    if isinstance(engine.module, ModuleBase):
        _make_hparams_plain(engine.module, checkpoint)
    for key in {"hyper_parameters", "datamodule_hyper_parameters"} & checkpoint.keys():
        checkpoint[key] = secrets.left_out(checkpoint[key])
    if not isinstance(engine.module, ModuleBase):
        portable.pack(checkpoint, moves_weights=not (trainer and lightning.saves_shards(trainer.strategy)))
    for key in {"optimizer_states", "lr_schedulers", checkpoint_format.KEY} & checkpoint.keys():
        checkpoint[key] = loadable_settings(checkpoint[key])
    if trainer is None or _writes_as_it_is_given(trainer):
        checkpoint.update(on_cpu(checkpoint))


def _writes_as_it_is_given(trainer: Trainer) -> bool:
    """Say whether this rank writes the checkpoint with a writer that would leave its tensors on the device."""
    strategy = trainer.strategy
    has_own_way = lightning.saves_shards(strategy) or isinstance(strategy.checkpoint_io, CheckpointWriter)
    return trainer.is_global_zero and not has_own_way


def _make_hparams_plain(module: ModuleBase, checkpoint: dict[str, Any]) -> None:
    if "hyper_parameters" not in checkpoint:
        return
    part, references = checkpoint[checkpoint_format.KEY], module._references
    if objects := hparams.objects_in(secrets.left_out(dict(checkpoint["hyper_parameters"]))):
        part["hparam_objects"] = objects
    saved = secrets.as_references(environment.replaced(config.plain(checkpoint["hyper_parameters"]), references))
    checkpoint["hyper_parameters"] = config.plain(saved)
    part["from_environment"] = sorted({*references.values(), *config.plain(environment.unresolved_among(saved))})
    if module._is_from_cli:  # LightningCLI takes every key for an argument of `__init__`.
        part["working_dir"] = checkpoint["hyper_parameters"].pop(WORKING_DIR, None)
    checkpoint.pop("hparams_type", None)


def on_load_checkpoint(engine: Engine, own: Own, checkpoint: dict[str, Any]) -> None:
    migrate.upgrade(checkpoint)
    portable.unpack_weights(checkpoint)
    portable.unseal(checkpoint, functools.partial(users_entries, engine.module, checkpoint))
    lightning.count_steps_both_ways(checkpoint)
    if not engine.keeps_weights:
        frozen.put_back(checkpoint, engine.module)
    if engine.loop is None and engine.run.settings.edit_checkpoint:
        engine.run.settings.edit_checkpoint(checkpoint)
    with lost_state.noting_changes(engine.module, engine.run.set_by_load_hook):
        own()
    engine.load_from(checkpoint)


def users_entries(module: LightningModule, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a checkpoint with what the module and its DataModule would add to it now."""
    entries = checkpoint | {"state_dict": dict(checkpoint["state_dict"]), "hyper_parameters": dict(module.hparams)}
    entries["hparams_type"] = type(module.hparams)
    trainer = lightning.attached_trainer(module)
    if trainer and (data := lightning.datamodule_of(trainer)):
        entries |= {type(data).__qualname__: data.state_dict(), "datamodule_hyper_parameters": dict(data.hparams)}
    type(module).on_save_checkpoint(module, entries)
    return {key: value for key, value in entries.items() if not isinstance(value, portable.Sealed)}


WRAPPED: dict[str, Callable[..., Any]] = {
    hook.__name__: hook
    for hook in (configure_callbacks, configure_model, configure_optimizers, on_save_checkpoint, on_load_checkpoint)
}


def install(cls: type) -> None:
    """Wrap the class's hooks, its own or inherited ones."""
    for name in WRAPPED:
        method = getattr(cls, name)
        if getattr(method, "_wrapper", None) is not method:
            setattr(cls, name, _wrapped(method, name))


def for_instance(module: LightningModule, name: str, value: Any) -> Any:
    """Wrap a hook that is set on one `fulmen.Module`, as LightningCLI does for `--optimizer`."""
    if name not in WRAPPED or not callable(value):
        return value
    return lambda *args, **kwargs: _call(engine_of(module), name, value, args, kwargs)


def around(engine: Engine, name: str, own: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap one hook of a plain module, for one run."""
    return lambda *args, **kwargs: _call(engine, name, own, args, kwargs)


def _call(engine: Engine, name: str, own: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    wrapper, bound = WRAPPED[name], functools.partial(own, *args, **kwargs)
    return wrapper(engine, bound, *args, **kwargs) if "checkpoint" in name else wrapper(engine, bound)


def _wrapped(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def hook(self: LightningModule, *args: Any, **kwargs: Any) -> Any:
        if getattr(type(self), name) is not hook or name in vars(self):  # Only the outermost wrapper acts.
            return method(self, *args, **kwargs)
        return _call(engine_of(self), name, method.__get__(self), args, kwargs)

    hook._wrapper = hook  # type: ignore[attr-defined]
    return hook
