"""This file runs the module's step on one batch, to see what it gives. It calls no hook, and leaves no trace."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch.trainer.states import RunningStage
from torch import Tensor, nn

from fulmen._support import lightning, rng
from fulmen._support.batch import duplicate, size_of
from fulmen._support.sharding import is_sharded
from fulmen.engine import keeping
from fulmen.engine.attribute_copy import Attributes, helpers_of
from fulmen.engine.forward.runner import gradients_apart
from fulmen.engine.forward.snapshot import Snapshot, metrics_in_use
from fulmen.engine.global_loss.arguments import losses_of
from fulmen.engine.optimization.gradients import local_gradients, total_norm
from fulmen.engine.training import Training

_START_HOOKS = ("on_train_start", "on_train_epoch_start", "on_train_batch_start")


@contextlib.contextmanager
def rehearsing(training: Training, *, keeps_parameters: bool = True) -> Iterator[None]:
    """Let steps run during the block without a trace. Lightning's counters are those of the latest checkpoint."""
    module, trainer = training.module, training.trainer
    metrics = Snapshot(module, metrics_in_use(module, "fit").values())
    metrics.take()
    flags = training.flags.read()
    with contextlib.ExitStack() as undo:
        undo.enter_context(rng.set_aside(module.device))
        undo.enter_context(lightning.keeping_counters(trainer))
        undo.enter_context(torch.compiler.set_stance("force_eager"))  # Other shapes would compile it again.
        undo.enter_context(keeping.logs(training))
        undo.enter_context(keeping.weights(module, with_parameters=keeps_parameters))
        undo.callback(Attributes(helpers_of(module)).put_back)
        undo.enter_context(keeping.objects(training.setup.unsaved_state.objects()))
        undo.enter_context(training.setup.unsaved_state.kept(removes_new=True))
        undo.callback(metrics.restore_metrics)
        undo.callback(training.flags.set, flags)
        undo.callback(undo.enter_context(gradients_apart(list(module.parameters()))))
        undo.enter_context(lightning.overriding(training.run, batch=None))
        if training.adapter.is_manual:
            undo.enter_context(keeping.optimizers(training))
        training.progress.write_to(trainer)
        lightning.write_is_last_batch(trainer, False)
        yield


def has_start_hooks(training: Training) -> bool:
    return any(map(training.hooks.has_users_listener, _START_HOOKS))


def owners_of_start_hooks(training: Training) -> list[Any]:
    return [one.owner for hook in _START_HOOKS for one in training.hooks.users_listeners(hook)]


def call_start_hooks(training: Training, last_batch: Sequence[int], data: Any) -> None:
    """Call the user's start hooks as for the run's last batch, and put back all that a checkpoint holds."""
    (epoch, step, index), trainer = last_batch, training.trainer
    callbacks = {str(number): one for number, one in enumerate(owners_of_start_hooks(training))}
    callbacks = {key: one for key, one in callbacks.items() if one is not training.module}
    with rehearsing(training), keeping.optimizers(training), keeping.objects(callbacks):
        dataclasses.replace(training.progress, epoch=epoch, epoch_stage="training", step=step).write_to(trainer)
        for hook in _START_HOOKS:
            for listener in training.hooks.users_listeners(hook):
                with contextlib.suppress(Exception):  # It may need more than a few samples.
                    arguments = (_seeded_batch(training, data), index) if hook == "on_train_batch_start" else ()
                    training.hooks.call_one(listener, (training.seed, epoch), *arguments)


@contextlib.contextmanager
def in_training_step(training: Training) -> Iterator[None]:
    with (
        lightning.overriding(training.trainer.state, stage=RunningStage.TRAINING),
        lightning.InHook(training.module, "training_step"),
        torch.enable_grad(),
    ):
        yield


@contextlib.contextmanager
def without_stepping(training: Training, backward: Callable[..., None]) -> Iterator[None]:
    """Send a step's own `manual_backward` to `backward`, and have its optimizers only call their closures."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(lightning.overriding(training.module, manual_backward=backward))
        stack.enter_context(lightning.overriding(training.trainer.strategy, optimizer_step=_only_call_closure))
        if training.adapter.is_manual:
            for optimizer in (managed.optimizer for managed in training.optimizers):
                stack.enter_context(lightning.overriding(optimizer, step=lambda closure=None: closure and closure()))
        yield


def training_step(training: Training, data: Any) -> tuple[list[float], list[float]]:
    """Return each loss of a training step, and the norm of its gradient."""
    adapter, module = training.adapter, training.module
    losses: list[float] = []
    norms: list[float] = []

    def measure(loss: Tensor, *_: object, **__: object) -> None:
        losses.append(float(loss.detach()))
        with contextlib.suppress(RuntimeError), torch.autocast(module.device.type, enabled=False):
            norms.append(_gradient_norm(training, loss))  # Reentrant checkpointing allows none.

    with in_training_step(training), without_stepping(training, measure):
        for phase in adapter.phases or (None,):
            with training.runner.in_phase(phase), training.runner.as_in_forward():
                batch = _seeded_batch(training, data)
                output = adapter.read(adapter.call("fit", batch), "fit", size_of(batch), None)
                found = losses_of(output)
            for loss in found:
                measure(loss)
    return losses, norms


def validation_step(training: Training, data: Any) -> dict[str, float]:
    """Return what a validation step logs, by name, and the loss that it returns under the name ""."""
    module = training.module
    metrics = Snapshot(module, metrics_in_use(module, "validate").values())
    metrics.take()
    flags = training.flags.read()
    with contextlib.ExitStack() as stack:
        stack.callback(metrics.restore_metrics)
        stack.callback(training.flags.set, flags)
        stack.enter_context(lightning.overriding(training.trainer.state, stage=RunningStage.VALIDATING))
        stack.enter_context(lightning.InHook(module, "validation_step"))
        stack.enter_context(torch.no_grad())
        stack.enter_context(training.runner.as_in_forward())
        calls = stack.enter_context(training.run.user_log.discarding())
        module.eval()
        returned = training.adapter.call("validate", _seeded_batch(training, data))
    found = {name: call.value for name, call in calls.items()}
    found[""] = returned.get("loss") if isinstance(returned, Mapping) else returned
    return {name: float(one) for name, one in found.items() if isinstance(one, float) or _is_scalar(one)}


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()


def _seeded_batch(training: Training, data: Any) -> Any:
    rng.seed_on(training.module.device, rng.derive_seed("rehearsal"))
    return lightning.transfer_batch(training.trainer, duplicate(data))


def _only_call_closure(optimizer: object, closure: Callable[[], Any], *_: object, **__: object) -> Any:
    return closure()


def gradients_of(parameters: list[nn.Parameter], loss: Tensor) -> Sequence[Tensor | None]:
    """Return the loss's gradients. Only FSDP2 needs a real backward. DDP would hear of one, and count it."""
    if not any(map(is_sharded, parameters)):
        return torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
    for parameter in parameters:
        parameter.grad = None
    loss.backward(retain_graph=True)
    return [parameter.grad for parameter in parameters]


def _gradient_norm(training: Training, loss: Tensor) -> float:
    parameters = [parameter for parameter in training.module.parameters() if parameter.requires_grad]
    found = gradients_of(parameters, loss)
    if any(map(is_sharded, parameters)):
        return float(training.updater.reducer.norm(parameters, local_gradients(parameters)))
    return float(total_norm([gradient for gradient in found if gradient is not None]))
