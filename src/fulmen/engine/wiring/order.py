"""The order of callbacks during a run, and the calls of `fulmen.callbacks.Callback`'s own hooks.

There is one list, the Trainer's, and Lightning calls it from first to last.
"""

import functools

from lightning.pytorch import Callback as LightningCallback
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from fulmen._support import lightning, messages
from fulmen._support.monitor import scalar_metrics
from fulmen.engine.callback import Callback, Context
from fulmen.engine.engine import training_of
from fulmen.engine.optimization.hooks import UpdateListener
from fulmen.engine.optimization.update import Update


def arrange(trainer: Trainer, first: LightningCallback, before_savers: LightningCallback) -> None:
    """`first`, the user's callbacks by priority, `before_savers`, and the savers."""
    theirs = sorted(
        _users(trainer, first, before_savers), key=lambda one: one.priority if isinstance(one, Callback) else 0
    )
    others, savers = list[LightningCallback](), list[LightningCallback]()
    for callback in theirs:
        (savers if isinstance(callback, Checkpoint) else others).extend([*_callers(trainer, callback), callback])
    lightning.set_callbacks(trainer, [first, *others, before_savers, *savers])


def put_back(trainer: Trainer, original: list[LightningCallback], *ours: LightningCallback) -> None:
    """The user's list, followed by those that joined it during the run."""
    places = {id(callback): index for index, callback in enumerate(original)}
    theirs = sorted(_users(trainer, *ours), key=lambda callback: places.get(id(callback), len(places)))
    lightning.set_callbacks(trainer, theirs)


def _users(trainer: Trainer, *ours: LightningCallback) -> list[LightningCallback]:
    added = (_UpdateCaller, _MetricsCaller, *map(type, ours))
    return [callback for callback in lightning.callbacks_of(trainer) if not isinstance(callback, added)]


def _callers(trainer: Trainer, callback: LightningCallback) -> list[LightningCallback]:
    """Lightning knows nothing of our hooks, so these stand just before a callback that defines any, and call them."""
    if not isinstance(callback, Callback):
        for hook in filter(lambda hook: hasattr(callback, hook), ("on_before_update", "on_after_update")):
            name = type(callback).__name__
            messages.warn_once(f"{name}.{hook} is never called. Make {name} a subclass of fulmen.callbacks.Callback.")
        return []
    context, callers = Context(trainer.lightning_module), list[LightningCallback]()
    if _defines(callback, "on_before_update") or _defines(callback, "on_after_update"):
        callers.append(_UpdateCaller(callback, context))
    if _defines(callback, "on_metrics"):
        callers.append(_MetricsCaller(callback, context))
    return callers


def _defines(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


class _UpdateCaller(UpdateListener):
    def __init__(self, callback: Callback, context: Context) -> None:
        self._after_update = functools.partial(callback.on_after_update, context)
        self._latest: Update | None = None
        if _defines(callback, "on_before_update"):
            self.before_update = functools.partial(callback.on_before_update, context)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        if (result := training_of(module).result) and result.update is not self._latest:
            self._latest = result.update
            self._after_update(result.update)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        """An epoch that ends unannounced has its last update here."""
        self.on_train_batch_end(trainer, module)


class _MetricsCaller(LightningCallback):
    def __init__(self, callback: Callback, context: Context) -> None:
        self._callback = callback
        self._context = context

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if lightning.is_validating_in_fit(trainer) and training_of(module).monitors.validation_counts:
            self._call(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.enable_validation and training_of(module).monitors.epoch_is_whole:
            self._call(trainer)

    def _call(self, trainer: Trainer) -> None:
        self._callback.on_metrics(self._context, self._context.all_gather(scalar_metrics(trainer))[0])
