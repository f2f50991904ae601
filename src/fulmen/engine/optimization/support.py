"""This file refuses, before the first step, the combinations of optimizers and settings that cannot work."""

import inspect
from collections.abc import Sequence

from fulmen._support import messages
from fulmen._support.names import listing
from fulmen._support.sharding import is_sharded
from fulmen.engine.adapters.base import Adapter
from fulmen.engine.forward.phases import check_names
from fulmen.engine.hooks import Hooks
from fulmen.engine.optimization.guard import running_statistics
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.parallel.passes import PassPlan
from fulmen.engine.trainer_run import TrainerRun
from fulmen.optim.optimizers import has_modes, needs_closure


def check_support(adapter: Adapter, optimizers: Sequence[ManagedOptimizer]) -> None:
    """Raise if an optimizer cannot work with the module's phases, its sharding or the other optimizers."""
    module = adapter.module
    check_names(adapter.phases, [managed.name for managed in optimizers])
    has_shards = any(map(is_sharded, module.parameters()))
    for managed in optimizers:
        path = managed.entry.selector.path if managed.entry else "configure_optimizers"
        kind = type(managed.optimizer)
        if needs_closure(managed.optimizer) and not managed.takes_closure:
            raise ValueError(f"{path}.closure: {kind.__name__} cannot step without one. Leave the key out.")
        if managed.takes_closure and len(inspect.signature(kind.step).parameters) < 2:
            raise ValueError(f"{path}.closure: {kind.__name__}.step takes no closure. Leave the key out.")
        if has_shards and (managed.takes_closure or has_modes(managed.optimizer)):
            what = "a closure" if managed.takes_closure else "train() and eval()"
            raise ValueError(f"{path}: {kind.__name__} has {what}, which fulmen does not support under FSDP2. Use DDP.")
        if managed.takes_closure and any(other.frequency % managed.frequency for other in optimizers):
            raise ValueError(
                f"{path}.frequency: a closure runs the batches since the last update again, and another optimizer "
                "steps in between. Give them one frequency, or use phases and return None as the loss to sit out."
            )
        if managed.takes_closure and managed.frequency > 1 and PassPlan.of(module.trainer):
            raise ValueError(
                f"{path}.frequency: with global_batch_size a closure runs one update's passes again, not those of "
                "several. Leave the frequency out, and raise global_batch_size."
            )
        if has_modes(managed.optimizer) and running_statistics(module):
            messages.info(
                f"{kind.__name__} validates with other weights than BatchNorm gathered its statistics with, so scores "
                "may lag. LayerNorm and GroupNorm have no such statistics."
            )
    names = [managed.name for managed in optimizers if managed.takes_closure]
    if len(names) > 1 and not adapter.phases:
        raise ValueError(
            f"optim: {listing(names)} each take a closure, and one would move the weights under the other. Give one "
            "optimizer all their parameters, or run them in turn as phases: forward={name: function}."
        )


def refuse_for_manual_optimization(run: TrainerRun, hooks: Hooks) -> None:
    """Raise if the run has a setting or a callback that needs fulmen to step the optimizers."""
    names = [name for name in ("micro_batch_size", "on_nonfinite") if getattr(run.settings, name) is not None]
    if PassPlan.of(hooks.trainer):
        names.append("global_batch_size")
    names += [type(listener.owner).__name__ for listener in hooks.listeners("on_before_update")]
    if names:
        raise ValueError(
            f"{listing(names)}: this needs fulmen to step the optimizers, and {type(run.module).__name__} does that "
            "itself, with automatic_optimization = False. Leave it out."
        )
