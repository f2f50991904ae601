"""This file calls the hooks of the callbacks and the module during training.

Before each call the random generators are seeded from the place in the run and from who is called. So nothing that a
hook draws can change training, or what another hook draws.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from torch import Tensor

from fulmen._support import lightning, rng
from fulmen._support.monitor import scalar_metrics
from fulmen._support.ranks import Ranks

# Whom a call is for. Savers come last among the callbacks, and at an epoch's end the monitors follow the module.
Audience = Literal["everyone", "callbacks", "all but savers", "savers", "all but monitors", "monitors", "module"]
Place = tuple[object, ...]  # Anything that tells this moment of the run from the others.
_OWN_HOOKS = ("on_before_update", "on_after_update", "on_metrics")
_NEVER_DRAW = ("fulmen.run.progress", "lightning.pytorch.callbacks.progress.")  # They show a run's progress.
_LOGS_AS = {"on_before_update": "on_before_optimizer_step", "on_after_update": "on_train_batch_end"}
_AUDIENCES: dict[Audience, Callable[[object], bool]] = {
    "everyone": lambda _: True,
    "callbacks": lambda owner: isinstance(owner, Callback),
    "all but savers": lambda owner: isinstance(owner, Callback) and not isinstance(owner, Checkpoint),
    "savers": lambda owner: isinstance(owner, Checkpoint),
    "all but monitors": lambda owner: not isinstance(owner, Checkpoint | EarlyStopping),
    "monitors": lambda owner: isinstance(owner, Checkpoint | EarlyStopping),
    "module": lambda owner: isinstance(owner, LightningModule),
}


class Listener(NamedTuple):
    """`Listener` holds one hook that a callback or the module defines."""

    owner: object
    key: str  # It tells the owner from all others, also in a resumed run.
    seed_key: str  # The hook's draws follow from it.
    hook: str
    function: Callable[..., Any]
    label: str  # For the profiler.


class Hooks:
    """`Hooks` finds out who defines which hook, and calls only those."""

    def __init__(self, trainer: Trainer, own_type: type[Callback], context: object) -> None:
        """Callbacks of `own_type` have a priority and three more hooks, whose first argument is `context`."""
        self.trainer, self.module = trainer, trainer.lightning_module
        self.first: Callback | None = None  # It stays at the head of the Trainer's list.
        self._own_type, self._context = own_type, context
        self._callbacks: list[Callback] | None = None
        self._listeners: dict[tuple[tuple[str, ...], Audience], list[Listener]] = {}
        self._backward_seed = 0
        self._backward_place: Place = ()

    def refresh(self) -> None:
        """Sort the Trainer's callbacks if their list has changed, which any hook or a tuner may do."""
        callbacks = lightning.callbacks_of(self.trainer)
        if callbacks == self._callbacks:
            return
        self._callbacks, self._listeners = sorted(callbacks, key=self._rank), {}
        lightning.set_callbacks(self.trainer, list(self._callbacks))

    def _rank(self, callback: Callback) -> tuple[bool, bool, int]:
        priority = getattr(callback, "priority", 0) if isinstance(callback, self._own_type) else 0
        return callback is not self.first, isinstance(callback, Checkpoint), priority

    def listeners(self, *hooks: str, audience: Audience = "everyone") -> list[Listener]:
        """List those who define these hooks: owner by owner, and the module last."""
        if self.trainer.callbacks != self._callbacks:  # type: ignore[attr-defined]
            self.refresh()
        if (found := self._listeners.get((hooks, audience))) is None:
            found = [listener for listener in self._find(hooks) if _AUDIENCES[audience](listener.owner)]
            self._listeners[hooks, audience] = found
        return found

    def _find(self, hooks: tuple[str, ...]) -> Iterator[Listener]:
        trainer, module, seen = self.trainer, self.module, Counter[object]()
        for callback in self._callbacks or ():
            name = callback.state_key
            key = f"{name} {seen[name]}"
            seen[name] += 1
            for hook in hooks:
                base, first = (self._own_type, [self._context]) if hook in _OWN_HOOKS else (Callback, [trainer, module])
                if (isinstance(callback, base) or hook != "on_metrics") and defines(callback, hook, base):
                    function = functools.partial(getattr(callback, hook), *first)
                    if hook == "on_metrics":
                        function = functools.partial(self._with_metrics, function)
                    # Only callbacks with the very same hook are counted, so that adding another changes no one's draws.
                    same = (name, hook, getattr(getattr(callback, hook), "__code__", None))
                    yield Listener(callback, key, f"{name} {seen[same]}", hook, function, f"[Callback]{name}.{hook}")
                    seen[same] += 1
        for hook in hooks:
            if hook not in _OWN_HOOKS and defines(module, hook, LightningModule):
                label = f"[LightningModule]{type(module).__name__}.{hook}"
                yield Listener(module, "module", "module", hook, getattr(module, hook), label)

    def _with_metrics(self, on_metrics: Callable[[dict[str, float]], None]) -> None:
        """Pass rank 0's values as they stand at this callback's turn, with those that earlier ones have logged."""
        on_metrics(Ranks(self.trainer.world_size).all_gather(scalar_metrics(self.trainer))[0])

    def has_listener(self, hook: str) -> bool:
        return bool(self.listeners(hook))

    def has_users_listener(self, hook: str) -> bool:
        """Say whether anyone defines this hook in code that is neither fulmen's nor Lightning's."""
        return bool(self.users_listeners(hook))

    def users_listeners(self, hook: str) -> list[Listener]:
        homes = [(one, getattr(getattr(one.owner, hook), "__module__", "")) for one in self.listeners(hook)]
        return [one for one, home in homes if not home.startswith(("fulmen.", "lightning."))]

    def call(self, hook: str, place: Place, *args: object, audience: Audience = "everyone") -> Any:
        """Call a hook, and return what the module's own has returned."""
        returned = None
        for listener in self.listeners(hook, audience=audience):
            result = self.call_one(listener, place, *args)
            returned = result if listener.owner is self.module else None
        return returned

    def call_with_newcomers(self, hook: str, place: Place) -> None:
        """Call a hook also on the callbacks that are added meanwhile, as Lightning's loop over its list would."""
        called: set[int] = set()
        while waiting := [one for one in self.listeners(hook) if id(one.owner) not in called]:
            called.add(id(waiting[0].owner))
            self.call_one(waiting[0], place)

    def call_together(self, calls: Mapping[str, tuple[object, ...]], place: Place, audience: Audience) -> None:
        """Call several hooks with their arguments, all of one callback's before the next callback's."""
        for listener in self.listeners(*calls, audience=audience):
            self.call_one(listener, place, *calls[listener.hook], logs_as=list(calls)[-1])

    def call_one(self, listener: Listener, place: Place, *args: object, logs_as: str | None = None) -> Any:
        """Seed the generators and call. `logs_as` is the hook whose defaults `self.log` takes, if not its own."""
        if not type(listener.owner).__module__.startswith(_NEVER_DRAW):
            rng.seed_on(self.module.device, rng.derive_seed(place, listener.hook, listener.seed_key))
        logs_as = logs_as or listener.hook
        logs_as = _LOGS_AS.get(logs_as, logs_as)
        with lightning.InHook(self.module, logs_as), lightning.profiler_of(self.trainer).profile(listener.label):
            return listener.function(*args)

    @contextlib.contextmanager
    def drawing_apart(self, *hooks: str) -> Iterator[None]:
        """Forget what callbacks draw in these hooks during the block. Lightning calls some within a step."""
        with contextlib.ExitStack() as stack:
            for owner, _, _, hook, _, _ in self.listeners(*hooks, audience="callbacks"):
                apart = rng.set_aside(self.module.device)(getattr(owner, hook))
                stack.enter_context(lightning.overriding(owner, **{hook: apart}))
            yield

    # Backward

    def before_backward(self, seed: int, place: Place) -> None:
        """Say which seed the next backward passes start from, and where their hooks are in the run."""
        self._backward_seed, self._backward_place = seed, place

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Run the strategy's backward. Its precision plugin calls the two hooks around it, so those are wrapped."""
        strategy, listeners = self.trainer.strategy, self.listeners("on_before_backward", "on_after_backward")
        rng.seed_on(self.module.device, self._backward_seed)
        if not listeners:
            lightning.backward_without_hooks(strategy, loss, **options)
            return
        with contextlib.ExitStack() as stack:
            for listener in listeners:
                seeded = functools.partial(self._call_around_backward, listener, getattr(listener.owner, listener.hook))
                stack.enter_context(lightning.overriding(listener.owner, **{listener.hook: seeded}))
            strategy.backward(loss, None, **options)

    def _call_around_backward(self, listener: Listener, hook: Callable[..., None], *args: object) -> None:
        rng.seed_on(self.module.device, rng.derive_seed(self._backward_place, listener.hook, listener.seed_key))
        hook(*args)
        rng.seed_on(self.module.device, self._backward_seed)


def defines(owner: object, hook: str, base: type) -> bool:
    """Say whether an object has another hook than that of its `base` class, be it from a subclass or set on it."""
    method = getattr(owner, hook, None)
    return callable(method) and getattr(method, "__func__", None) is not getattr(base, hook)
