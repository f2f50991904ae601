"""This file serves validation, testing and prediction. Lightning runs their loops, and the module's steps come here."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch import nn

from fulmen._support import lightning, rng
from fulmen._support.batch import without_rows
from fulmen._support.sharding import local_part
from fulmen.data.batch_loader import BatchLoader
from fulmen.data.evaluation_lengths import EvaluationLengths
from fulmen.data.lengths import has_exact_length
from fulmen.engine import unpadding
from fulmen.engine.adapters.plain import PlainAdapter
from fulmen.engine.batch import Batch
from fulmen.engine.counting import calls
from fulmen.engine.forward.delivery import passes_of
from fulmen.engine.forward.pass_buffers import PassBuffers
from fulmen.engine.forward_only import ForwardOnly
from fulmen.engine.logging import epoch_values
from fulmen.engine.logging.evaluation import Evaluation
from fulmen.engine.logging.publish import dataset_name
from fulmen.engine.module_state import UnsavedState
from fulmen.engine.parallel.passes import PassPlan, refuse_loose_passes
from fulmen.engine.trainer_run import TrainerRun


class Evaluator:
    """`Evaluator` runs the steps of an evaluation.

    Each draws the same random numbers, so scores differ by the weights alone.
    """

    def __init__(self, run: TrainerRun) -> None:
        self._run, self._module, self._ranks = run, run.module, run.ranks
        self._stages: dict[str, ForwardOnly] = {}
        self._evaluation: Evaluation | None = None
        self._pass_buffers: PassBuffers | None = None
        self._lengths = EvaluationLengths()
        self.evens_out_gathers = False  # It does while a sampler's padding is left out.
        self._prediction_seed = 0
        self._first_fillers: list[float] = []  # By loader, the batch that has only a sampler's padding.
        self.place = (0, 0)  # The indices of the current batch and of its loader.

    # Each of the next four stands in for a method of Lightning's loop, and gets that method.

    def open_loaders(self, open_them: Callable[[], None]) -> None:
        module, trainer = self._module, self._module.trainer
        if trainer.state.fn == "fit":
            lightning.measure_evaluation_data(trainer)  # A hook may have changed the data.
            if self._run.settings.prepare_validation_loaders:
                self._run.settings.prepare_validation_loaders(lightning.loaders_of(trainer))
        if not lightning.is_validating_in_fit(trainer):  # The fit loop seeds the generators whenever it needs them.
            self._run.until_evaluation_ends.enter_context(rng.set_aside(module.device))
        if trainer.state.fn == "fit":
            rng.seed_on(module.device, rng.derive_seed("validation loaders"))
        undo, loaders = self._run.until_evaluation_ends, lightning.loaders_of(trainer)
        if any(map(unpadding.has_padding, loaders)):
            gather = functools.partial(unpadding.gather_evenly, trainer.strategy.all_gather, self._ranks)
            undo.enter_context(lightning.overriding(trainer.strategy, all_gather=gather))
            undo.enter_context(lightning.overriding(self, evens_out_gathers=True))
        self._first_fillers = [unpadding.leave_out_padding(loader, undo) for loader in loaders]
        open_them()
        self._lengths.extend(trainer)

    def begin(self, call_start_hooks: Callable[[], None]) -> None:
        module, trainer, ranks = self._module, self._module.trainer, self._ranks
        stage = "test" if trainer.testing else "validate"
        if ranks.size > 1:
            self._run.until_evaluation_ends.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "It is recommended to use `self.log")  # `end_epoch` joins the ranks.
            mine = [
                isinstance(one, BatchLoader) or (has_exact_length(one) and sized_len(one))
                for one in lightning.loaders_of(trainer)
            ]
            lengths = ranks.exchange(mine)
            self._stage(stage).are_in_step = all(theirs == mine and all(theirs) for theirs in lengths)
        plan = PassPlan.of(trainer)  # A cache that grows with a rank's samples would show in the bits.
        self._pass_buffers = (
            PassBuffers(module, ranks, 1, keeps_changes=False) if plan and plan.wants_same_bits else None
        )
        self._evaluation = Evaluation(stage, self._run.adapter.metrics_of(stage))
        ranks.be_wary()
        self._isolate()
        traces = self._run.validation_traces
        with traces.around_start_hooks() if traces else contextlib.nullcontext():
            call_start_hooks()

    def end_epoch(self, call_epoch_end_hooks: Callable[[], None]) -> None:
        trainer = self._module.trainer
        self.keep_others_company("test" if trainer.testing else "validate")
        if self._run.reducer:
            self._run.reducer.end_evaluation()
        epoch_values.join_over_ranks(trainer, self._ranks)
        if self._evaluation and not (trainer.sanity_checking or self._run.adapter.is_plain):
            self._evaluation.finish(trainer, self._ranks, self._run.user_log.names)
        traces = self._run.validation_traces
        with traces.undone_after_hooks() if traces else contextlib.nullcontext():
            call_epoch_end_hooks()
        if traces:
            traces.note_rebuilt()
        self._run.callback_log.add_to_results(trainer)

    def end(self, call_end_hooks: Callable[[], None]) -> None:
        self._run.end_evaluation()
        call_end_hooks()
        self._run.callback_log.flush(self._module.trainer)

    def _isolate(self) -> None:
        """Seed the evaluation's start hooks, and make sure that it leaves the weights as they are."""
        module, undo = self._module, self._run.until_evaluation_ends
        rng.seed_on(module.device, rng.derive_seed("evaluation", self._run.data_rank))
        self._run.transfer.seed = 0
        if self._run.validation_traces:
            undo.callback(self._run.validation_traces.forget)
        for layer in module.modules():
            if isinstance(layer, nn.TransformerEncoder) and not calls.is_compiled(module):
                undo.enter_context(calls.spare_fast_path(layer))
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:  # It rescales rows.
                weight = local_part(layer.weight).detach()
                undo.callback(weight.copy_, weight.to("cpu", copy=True))

    def keep_others_company(self, stage: str) -> None:
        """Where layers communicate, run fillers until every rank has used up its data. All ranks must call this."""
        runner = self._run.runner(stage)
        with contextlib.ExitStack() as stack:
            has_begun = False
            while (fillers := runner.splitter.fillers_after_end(self._module.device)) is not None:
                if not has_begun:
                    has_begun = True
                    stack.enter_context(UnsavedState(self._module).kept())
                    stack.enter_context(self._run.user_log.discarding())
                    stack.enter_context(runner.as_in_forward())
                for one, phase in itertools.product(fillers, self._run.adapter.phases or (None,)):
                    with runner.in_phase(phase):
                        runner.run(one)

    # The steps

    def evaluate(self, stage: str, data: Any, index: int, loader: int | None) -> dict[str, Any]:
        evaluation = self._evaluation
        assert evaluation is not None
        if self._run.validation_traces:
            self._run.validation_traces.before_forward(is_sanity_check=self._module.trainer.sanity_checking)
        batch = self._begin_batch(stage, data, index, loader or 0, rng.derive_seed("evaluation", loader, index))
        evaluation.begin_batch(loader, in_passes=batch.is_in_passes)
        return self._stage(stage).run(batch, evaluation.record, evaluation.record_means, self._pass_buffers).state

    def begin_prediction(self) -> None:
        """Unlike an evaluation, a prediction takes its seed from torch's generator, and so draws anew each time."""
        self._prediction_seed = rng.draw_seed()
        self._run.until_evaluation_ends.enter_context(rng.set_aside(self._module.device))
        if metrics := self._run.adapter.metrics_of("predict"):
            metrics.reset()

    def predict(self, data: Any, index: int, loader: int) -> dict[str, Any]:
        batch = self._begin_batch("predict", data, index, loader, rng.derive_seed(self._prediction_seed, loader, index))
        state = self._stage("predict").run(batch, _ignore, _ignore).state
        return without_rows(state) if batch.is_filler else state

    def run_plain_step(self, stage: str, step: Callable[..., Any], data: Any, *indices: int) -> Any:
        """Stand in for the strategy's `step`, which leads to a plain module's own, and run it on each micro-batch."""
        adapter = self._run.adapter
        run = self.predict if stage == "predict" else functools.partial(self.evaluate, stage)
        assert isinstance(adapter, PlainAdapter)
        with adapter.evaluating_with(lambda part: step(part, *indices)):
            return adapter.for_hooks(run(data, *self.place))

    def name_of_set(self) -> str | None:
        """Return the name of the validation or test set whose forward is running, if it has one."""
        evaluation = self._evaluation if self._run.user_log.is_in_forward else None
        return dataset_name(self._module.trainer, evaluation.loader) if evaluation else None

    def _stage(self, stage: str) -> ForwardOnly:
        if stage not in self._stages:
            self._stages[stage] = ForwardOnly(self._run.runner(stage), self._ranks, are_in_step=False)
        return self._stages[stage]

    def _begin_batch(self, stage: str, data: Any, index: int, loader_index: int, seed: int) -> Batch:
        module, splitter, delivery = self._module, self._run.runner(stage).splitter, self._run.transfer.take_delivery()
        batch = self._run.batch = Batch(index, data, seed, is_in_passes=delivery is not None)
        loader = None
        if self._ranks.size > 1 or not index:
            loaders = lightning.loaders_of(module.trainer)
            loader = loaders[loader_index] if loader_index < len(loaders) else None
        if delivery:
            batch.is_filler, self._run.transfer.seed = delivery.is_filler, seed
        elif isinstance(loader, BatchLoader):
            refuse_loose_passes(loader)
            batch.is_filler = index >= loader.first_filler
        elif stage != "predict":
            batch.is_filler = index >= self._first_fillers[loader_index]
        batch.passes = splitter.pad_passes(passes_of(batch, delivery, self._run.data_rank), module.device)
        if batch.passes and not index:
            splitter.begin_loader(batch.passes[0].data, loader)
            self._run.runner(stage).counter.findings.clear()
        return batch


def _ignore(_: object) -> None:
    """Predictions are not recorded."""
