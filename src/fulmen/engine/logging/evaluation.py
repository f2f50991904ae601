"""This file holds the means and metrics of one validation or test, over any number of loaders."""

import copy
from collections.abc import Collection

from lightning.pytorch import Trainer

from fulmen._support import messages
from fulmen._support.metric_states import OrderFreeSums
from fulmen._support.metrics import PREFIXES, StageMetrics
from fulmen._support.ranks import Ranks
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.logging import means
from fulmen.engine.logging.publish import publish_evaluation, sorted_loaders


class Evaluation:
    """`Evaluation` collects losses, logged values and metrics for each loader, and publishes them at the end."""

    def __init__(self, stage: str, metrics: StageMetrics | None, owner: str = "") -> None:
        """`owner` is the name of the callback whose values these are. The model's have none."""
        self.prefix = PREFIXES[stage]
        self._means_prefix = f"{self.prefix}_{owner}" if owner else self.prefix
        self.metrics = metrics or StageMetrics()
        self.metrics.reset()
        # By loader; None is the only loader.
        self.loader: int | None = None
        self._terms: dict[int | None, means.Terms] = {}
        self._sums: dict[int | None, OrderFreeSums] = {}
        self._finished_metrics: dict[int | None, StageMetrics] = {}

    def begin_batch(self, loader: int | None, *, in_passes: bool = False) -> None:
        if loader != self.loader and self._terms:
            # Forward finds the metrics on the module, so the next loader goes on with the same objects.
            self._finished_metrics[self.loader] = copy.deepcopy(self.metrics)
            self.metrics.reset()
        self.loader = loader
        if loader not in self._terms:
            self._terms[loader] = {}
            if in_passes and self.metrics:
                self._sums[loader] = OrderFreeSums()
        self.metrics.note_counts()

    def record(self, output: StepOutput) -> None:
        self.record_means(output)
        self.metrics.update_from(output.states())
        if sums := self._sums.get(self.loader):
            sums.take(self.metrics)
        self.metrics.note_counts()  # For the batch's next pass.

    def record_means(self, output: StepOutput) -> None:
        means.add_terms(self._terms[self.loader], output, self._means_prefix)

    def finish(self, trainer: Trainer, ranks: Ranks, taken: Collection[str]) -> None:
        """Join the ranks' results and publish them, but for the names that `self.log` has `taken`.

        All ranks must call this.
        """
        metrics = {**self._finished_metrics, self.loader: self.metrics}
        means.fetch(self._terms.values())
        everyone = ranks.all_gather({key: (terms, metrics[key].updated()) for key, terms in self._terms.items()})
        for loader, sums in self._sums.items():
            sums.put_back(metrics[loader], ranks)
        step = "test_step" if trainer.testing else "validation_step"
        if not any(everyone) and getattr(type(trainer.lightning_module), step).__module__ != "fulmen.module":
            messages.advise(f"{step} is overridden and does not call super(), so no loss or metric is logged for it.")
        results = {}
        for loader in sorted_loaders({loader for seen in everyone for loader in seen}):
            terms, updated = zip(*(seen[loader] for seen in everyone if loader in seen), strict=True)
            own_metrics = metrics[loader] if loader in metrics else self._unused_metrics()
            scalars = own_metrics.scalars(set().union(*updated), self.prefix, ranks)
            found = {name: means.total_of(own).mean for name, own in means.joined(terms).items()}
            results[loader] = means.with_final_names(found, ()) | scalars
        publish_evaluation(trainer, results, taken)

    def _unused_metrics(self) -> StageMetrics:
        """Return empty metrics, with which a rank that had no batch of a loader takes part in computing them."""
        unused = copy.deepcopy(self.metrics)
        unused.reset()
        return unused
