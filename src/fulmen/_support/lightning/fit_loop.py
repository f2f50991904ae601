"""This file lets fulmen's loop stand in for Lightning's fit loop, and wrap its evaluation loops."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from fulmen._support.lightning.logs import CURRENT_HOOK, InHook
from fulmen._support.lightning.overrides import overriding
from fulmen._support.lightning.trainer import profiler_of


class UnopenedLoaders(CombinedLoader):
    """Lightning opens the training loaders as soon as it has set them up. Through this class, it opens nothing."""

    def __iter__(self) -> Any:
        return iter(())

    def __len__(self) -> int:
        lengths = [math.inf if (length := sized_len(one)) is None else length for one in self.flattened]
        limited = map(min, lengths, self.limits or lengths)
        return (min if self._mode == "min_size" else max)(limited)  # type: ignore[return-value]

    def _state_dicts(self) -> list[dict[str, Any]]:
        return []  # Their position is part of `Progress`.


@contextlib.contextmanager
def replacing_fit_loop(trainer: Trainer, run: Callable[[], None]) -> Iterator[None]:
    """Have the Trainer call `run` in place of its fit loop, and leave it to that to read the training loaders."""
    source = trainer.fit_loop._data_source

    def dataloader() -> UnopenedLoaders:
        given = type(source).dataloader(source)
        if not isinstance(given, CombinedLoader):
            return UnopenedLoaders(given, "max_size_cycle")
        if given._mode == "sequential":
            raise ValueError('train: a CombinedLoader cannot have mode="sequential". Use ConcatDataset, or a Mixture.')
        return UnopenedLoaders(given.iterables, given._mode)

    with overriding(trainer.fit_loop, run=run), overriding(source, dataloader=dataloader):
        yield


def begin_fit_loop(trainer: Trainer) -> None:
    """After a checkpoint was loaded, the validation loop would otherwise go on from its saved batch."""
    trainer.fit_loop.epoch_loop.restarting = False
    torch.set_grad_enabled(True)


def training_step_of(trainer: Trainer) -> Callable[[Any, int], Any]:
    """Return the strategy's way to `training_step`, through autocast and DDP. An override may take no `batch_idx`."""
    if is_param_in_hook_signature(trainer.lightning_module.training_step, "batch_idx", min_args=2):
        return trainer.strategy.training_step
    return lambda batch, _: trainer.strategy.training_step(batch)


class InTrainingStep:
    """Inside this context, Lightning and its profiler take the module to be in `training_step`.

    With `as_manual` Lightning also takes optimization for manual there, and so allows `manual_backward`.
    """

    def __init__(self, trainer: Trainer, *, as_manual: bool) -> None:
        self.attributes, self.profiler = vars(trainer.lightning_module), profiler_of(trainer)
        self.inside: dict[str, object] = {CURRENT_HOOK: "training_step"}
        self.outside: dict[str, object] = {CURRENT_HOOK: None}
        if as_manual:
            self.inside["_automatic_optimization"], self.outside["_automatic_optimization"] = False, True
        self.label = f"[Strategy]{type(trainer.strategy).__name__}.training_step"  # `PyTorchProfiler` counts these.

    def __enter__(self) -> None:
        self.attributes.update(self.inside)
        self.profiler.start("run_training_batch")
        self.profiler.start(self.label)

    def __exit__(self, *_: object) -> None:
        self.profiler.stop(self.label)
        self.profiler.stop("run_training_batch")
        self.attributes.update(self.outside)


@contextlib.contextmanager
def counting_manual_steps(trainer: Trainer) -> Iterator[None]:
    """Inside, each step of one of `self.optimizers()` raises `global_step`."""
    loop = trainer.fit_loop.epoch_loop.manual_optimization
    loop.on_run_start()
    try:
        yield
    finally:
        loop.on_run_end()


def set_up_training_data(trainer: Trainer) -> CombinedLoader | None:
    """Return the training loaders. Lightning asks for them at the first call, and again when a reload is due."""
    trainer.fit_loop.setup_data()
    return training_loaders(trainer)


def training_loaders(trainer: Trainer) -> CombinedLoader | None:
    return trainer.fit_loop._combined_loader


def epochs_between_reloads(trainer: Trainer) -> int:
    return trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]


def as_in_epoch(trainer: Trainer, epoch: int) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `current_epoch` is this one."""
    return overriding(trainer.fit_loop.epoch_progress.current, processed=epoch, completed=epoch)


def reload_as_of(trainer: Trainer, epoch: int) -> None:
    """Ask for the training loaders as that epoch did. A resumed run would count reloads from its own start."""
    loop = trainer.fit_loop
    with as_in_epoch(trainer, epoch):
        loop._combined_loader = None
        loop.setup_data()
    loop.epoch_loop.val_loop._last_val_dl_reload_epoch = epoch


def set_up_validation_data(trainer: Trainer) -> None:
    if trainer.val_dataloaders is None:
        with overriding(trainer.state, stage=RunningStage.VALIDATING):
            trainer.fit_loop.epoch_loop.val_loop.setup_data()


def seconds_between_validations(trainer: Trainer) -> float | None:
    """Return `val_check_interval` if it was given as a time."""
    return trainer._val_check_time_interval  # type: ignore[attr-defined]


@contextlib.contextmanager
def validating(trainer: Trainer) -> Iterator[Callable[[Callable[[], None]], None]]:
    """Inside, the Trainer is validating. The yielded function runs the loop, given one that calls the end hooks."""
    loop, connector = trainer.fit_loop.epoch_loop.val_loop, trainer._logger_connector

    def run(call_end_hooks: Callable[[], None]) -> None:
        def end() -> None:
            call_end_hooks()
            trainer.strategy.on_validation_end()
            connector.reset_results()

        module = trainer.lightning_module
        pending = [(parameter, parameter.grad) for parameter in module.parameters() if parameter.grad is not None]
        with InHook(module, "on_validation_model_zero_grad"):
            module.on_validation_model_zero_grad()
        for parameter, gradient in pending:  # A validation must not change what the next update is made of.
            parameter.grad = gradient
        with overriding(loop, _on_evaluation_end=end):
            loop.run()

    trainer.validating, is_first_batch = True, connector._first_loop_iter
    yield run
    trainer.training, connector._first_loop_iter = True, is_first_batch


class EvaluationWrapper(Protocol):
    """Each method stands in for one step of Lightning's evaluation loop, and is given that step to call."""

    def open_loaders(self, step: Callable[[], None], /) -> None: ...

    def begin(self, step: Callable[[], None], /) -> None: ...

    def end_epoch(self, step: Callable[[], None], /) -> None: ...

    def end(self, step: Callable[[], None], /) -> None: ...


@contextlib.contextmanager
def wrapping_evaluation(trainer: Trainer, wrapper: EvaluationWrapper) -> Iterator[None]:
    """Wrap four steps of the evaluation loops, since no callback can come both before and after all the others."""
    with contextlib.ExitStack() as stack:
        for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            wrapped = {
                "reset": functools.partial(wrapper.open_loaders, loop.reset),
                "on_run_start": functools.partial(wrapper.begin, loop.on_run_start),
                "_on_evaluation_epoch_end": functools.partial(wrapper.end_epoch, loop._on_evaluation_epoch_end),
                "_on_evaluation_end": functools.partial(wrapper.end, loop._on_evaluation_end),
                "_verify_dataloader_idx_requirement": _verifying_once(loop),
            }
            stack.enter_context(overriding(loop, **wrapped))
        yield


def _verifying_once(loop: Any) -> Callable[[], None]:
    """Have the hooks' signatures checked once for each number of loaders, and not at every validation."""
    verify, verified = loop._verify_dataloader_idx_requirement, set[tuple[int, bool]]()

    def verify_if_new() -> None:
        if (loaders := (loop.num_dataloaders, loop._is_sequential)) not in verified:
            verify()
            verified.add(loaders)

    return verify_if_new
