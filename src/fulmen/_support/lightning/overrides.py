"""This file replaces methods and attributes of one of Lightning's objects for a while. No class is changed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Timer


def wrapping_time_check(
    timer: Timer, wrapper: Callable[[Callable[[Trainer], None], Trainer], None]
) -> contextlib.AbstractContextManager[None]:
    """Have `wrapper` called in place of the timer's check, which broadcasts. It gets that check and the Trainer."""
    return overriding(timer, _check_time_remaining=functools.partial(wrapper, timer._check_time_remaining))


@contextlib.contextmanager
def overriding(owner: object, **attributes: object) -> Iterator[None]:
    """Set attributes on one object of the user's, and leave it as it was afterwards."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(owner).pop(name, None)
        vars(owner).update(before)


def standing_in(module: LightningModule, **methods: object) -> contextlib.AbstractContextManager[None]:
    """Replace methods of one module, like `overriding`. A copy or a pickle that is made meanwhile has its own."""
    replaced = {name: vars(module)[name] for name in methods if name in vars(module)}
    get_state = module.__getstate__

    def get_own_state() -> dict[str, Any]:
        state = {name: value for name, value in get_state().items() if name not in (*methods, "__getstate__")}
        return state | replaced

    return overriding(module, __getstate__=get_own_state, **methods)


def loading_loosely(module: LightningModule) -> contextlib.AbstractContextManager[None]:
    return overriding(module, _strict_loading=False)


def as_attached(module: LightningModule, trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    return overriding(module, _trainer=trainer)


def call_before_each_run(trainer: Trainer, function: Callable[[Trainer], None]) -> None:
    """Call a function whenever a run has got its module, before any hook. Spawned ranks call it themselves."""
    vars(trainer._callback_connector)["_attach_model_callbacks"] = functools.partial(_before_run, trainer, function)


def _before_run(trainer: Trainer, function: Callable[[Trainer], None]) -> None:
    function(trainer)
    type(trainer._callback_connector)._attach_model_callbacks(trainer._callback_connector)


def without_signal_handlers(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """Keep Lightning from installing handlers, which would save, broadcast or exit from inside a signal."""
    return overriding(trainer._signal_connector, register_signal_handlers=lambda: None)


def noting_sigterm(trainer: Trainer, note: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Have a SIGTERM only noted. On several ranks Lightning's handler broadcasts, and so hangs if one rank gets it."""
    return overriding(trainer._signal_connector, _sigterm_notifier_fn=lambda *_: note())
