"""This file holds what a `fit` builds and checks along with its optimizers, before any hook has touched the module."""

from collections.abc import Sequence
from contextlib import ExitStack

from fulmen.engine import pretrained
from fulmen.engine.hooks import Hooks
from fulmen.engine.inspection import check_optimizers
from fulmen.engine.module_state import UnsavedState
from fulmen.engine.optimization.assembly import unowned_parameters
from fulmen.engine.optimization.evaluation_weights import EvaluationWeights
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.support import check_support, refuse_for_manual_optimization
from fulmen.engine.parallel.passes import PassPlan
from fulmen.engine.parallel.strategies import reducer_for, with_fixed_order
from fulmen.engine.trainer_run import TrainerRun
from fulmen.engine.validation_traces import ValidationTraces


class ModelSetup:
    """`ModelSetup` holds what is built along with the optimizers.

    It outlives the loop, which a tuner may run several times.
    """

    def __init__(self, run: TrainerRun, hooks: Hooks, optimizers: Sequence[ManagedOptimizer], undo: ExitStack) -> None:
        """`undo` is closed when the Trainer's run ends."""
        module, self.trainer = run.module, run.module.trainer
        run.runner("fit")  # It may refuse the module's settings.
        if run.adapter.is_manual:
            refuse_for_manual_optimization(run, hooks)
        else:
            check_optimizers(self.trainer, module, optimizers)
            check_support(run.adapter, optimizers)
        self.hooks, self.optimizers = hooks, optimizers
        self.plan = PassPlan.of(self.trainer)
        reducer = reducer_for(hooks, run.ranks, self.plan, undo)
        self.reducer = run.reducer = with_fixed_order(reducer, optimizers, self.plan, self.trainer)
        self.unowned = unowned_parameters(module, optimizers)
        self.unsaved_state = UnsavedState(module)
        self.validation_traces = run.validation_traces = ValidationTraces(module, self.unsaved_state)
        self.woken = pretrained.wake(module, optimizers, undo)
        self.evaluation_weights = EvaluationWeights(module, optimizers)
