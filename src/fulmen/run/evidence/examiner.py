"""This file gathers a run's evidence as it starts, compares it with the checkpoint's, and acts on the result."""

import json
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from lightning.pytorch import LightningModule
from torch import Tensor

from fulmen.data.replayed import holds_iterator
from fulmen.engine.batch import Batch
from fulmen.engine.engine import engine_of, loop_of
from fulmen.engine.examiner import Examiner
from fulmen.engine.optimization.lr_schedules import Schedule
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.update import Update
from fulmen.engine.training import Training
from fulmen.run.evidence import rates
from fulmen.run.evidence.data import DataEvidence
from fulmen.run.evidence.sketch import Difference
from fulmen.run.evidence.weights import runs_behind
from fulmen.run.evidence.witnessing import Witnessing
from fulmen.run.folder import RunFolder

_MOST_NUMBERS = 200


class OtherRun(Exception):
    """`OtherRun` is raised on all ranks when the folder's run is not this call's."""

    def __init__(self, differences: Sequence[Difference], *, has_used_data: bool = False) -> None:
        super().__init__("; ".join(difference.text for difference in differences))
        self.differences = list(differences)
        self.has_used_data = has_used_data  # Whether finding that out has taken batches from an iterator.


class RunExaminer(Examiner):
    """`RunExaminer` serves one fit. Rank 0's evidence decides for all."""

    _data: DataEvidence  # From `see_data` on.
    _witnessing: Witnessing  # From `see_restored` on.

    def __init__(self, folder: RunFolder, module: LightningModule, report: Callable[[str], None]) -> None:
        """`report` is told the differences under `on_change="warn"`."""
        self._folder, self._module, self._report = folder, module, report
        self._trainer, self._ranks, record = module.trainer, engine_of(module).run.ranks, folder.record
        is_resuming = folder.start is not None and not folder.is_branching
        is_resuming &= str(self._trainer.ckpt_path) == str(folder.start)  # The user may have given another.
        self._start = folder.start.name if folder.start and is_resuming else None
        self._saved: dict[str, Any] = json.loads(record.evidence) if is_resuming and record.evidence else {}
        self._found: dict[str, Any] = {"limits": [self._trainer.max_epochs, self._trainer.max_steps]}
        self._has_warned = self._has_used_data = False
        self._is_own_module = record.id in runs_behind(module)  # Then it no longer shows how it was built.
        self._rank_ratio = self._ranks.size / record.recipe.get("devices", self._ranks.size)
        self.has_evidence = bool(self._saved)

    @property
    def _training(self) -> Training:
        return loop_of(self._module).training

    @property
    def _goes_on_anyway(self) -> bool:
        return self._folder.options.on_change == "warn"

    @property
    def _has_other_limits(self) -> bool:
        return bool(self._found["limits"] != self._saved["limits"])

    def _judge(self, differences: Sequence[Difference]) -> None:
        """Go on unless rank 0 has found differences."""
        if not (differences := self._ranks.exchange(differences)[0]):
            return
        if not self._goes_on_anyway:
            self._leave(differences)
        self._has_warned = True
        self._report("; ".join(difference.text for difference in differences))

    def _leave(self, differences: Sequence[Difference]) -> NoReturn:
        if loop := engine_of(self._module).loop:
            loop.training.data.changes.undo()
            loop.training.evaluation_weights.eval()
        if self._folder.verdict_path and self._trainer.local_rank == 0:
            self._folder.verdict_path.write_bytes(pickle.dumps(list(differences)))
        self._trainer.strategy.barrier()
        raise OtherRun(differences, has_used_data=self._has_used_data)

    def confirm(self) -> None:
        """Take the folder's run for this call's, and begin to write to the folder."""
        folder = self._folder
        if not folder.is_unconfirmed:
            return
        if folder.is_taken and self._witnessing.has_compared:
            raise RuntimeError(f"{folder.path} is in use by another start of this run. Wait for it.")
        if folder.is_taken:
            self._leave([Difference("it is in use", "in use", [])])
        self._witnessing.keep_only([] if self._goes_on_anyway else folder.record.names_kept())
        folder.confirm()

    # The start

    def see_weights(self, *, is_last_look: bool) -> None:
        if "weights" in self._found:
            return
        folder, module, weights = self._folder, self._module, self._folder.initial_weights
        weights.look_at(module)
        if not is_last_look:
            return
        in_eval_mode = [name for name, layer in module.named_modules() if not layer.training]  # `explain` reads it.
        self._found["in_eval_mode"] = self._saved.get("in_eval_mode", in_eval_mode)
        self._found["weights"] = self._saved["weights"] if self._is_own_module and self._saved else weights.describe()
        if self._saved and not self._is_own_module and not folder.record.parent:
            is_loaded = bool(runs_behind(module)) or getattr(module, "_has_own_weights", False)
            known = {"has_own_seed": folder.options.seed is not None, "saves_frozen": folder.options.save_frozen}
            self._judge(weights.differences(self._saved["weights"], is_loaded=is_loaded, **known))

    def see_first_values(self, name: str, values: Tensor, seed: int | None) -> None:
        self._folder.initial_weights.note_first_values(name, values, seed)

    def see_placed_model(self) -> None:
        if "first_values" in self._found:
            return
        folder, saved = self._folder, self._saved.get("first_values", {})
        if folder.undo:
            folder.undo.see_placed_model()
        self._found["first_values"] = saved or folder.initial_weights.first_values()
        if saved and not folder.record.parent:
            self._judge(folder.initial_weights.first_value_differences(saved))

    def see_optimizers(self, optimizers: Sequence[ManagedOptimizer], returned: Any) -> None:
        self._found |= rates.describe(self._module, optimizers, returned)
        options, saved = self._folder.options, self._saved
        if not saved or options.resume_hparams == "config":
            return
        found = rates.optimizer_differences(saved, self._found, self._rank_ratio)
        may_follow_length = self._rank_ratio != 1 or (self._has_other_limits and options.on_change != "new")
        found += rates.schedule_differences(saved, self._found, self._rank_ratio, may_follow_length=may_follow_length)
        if self._goes_on_anyway:  # It does so with the checkpoint's settings. The engine names those of `optim`.
            self._found |= {name: saved[name] for name in ("optimizers", "schedules")}
            found = [] if any(managed.entry for managed in optimizers) else found
        self._judge(found[:1])

    def see_numbers(self) -> None:
        numbers = sorted(self._training.setup.unsaved_state.numbers().items(), key=lambda item: item[0].count("."))
        is_known = self._is_own_module and self._saved
        self._found["numbers"] = self._saved["numbers"] if is_known else dict(numbers[:_MOST_NUMBERS])

    def see_data(self) -> None:
        self._data = DataEvidence(self._training)
        self._data.require_same_on_all_ranks()
        self._found["data"] = found = self._data.describe()
        if not self._saved:
            return
        saved, is_comparable = self._saved["data"], self._rank_ratio == 1 or self._saved.get("is_shared")
        is_judge = is_comparable and not self._ranks.own
        self._judge(self._data.differences(saved, has_same_ranks=self._rank_ratio == 1) if is_judge else [])
        first, second = (found, saved) if self._goes_on_anyway else (saved, found)
        self._found["data"] = {key: first[key] or second[key] for key in found}
        self._found["data"]["loaders"] = found["loaders"] or saved["loaders"]  # They follow the number of ranks.

    def see_restored(self) -> None:
        folder = self._folder
        self._witnessing = witnessing = Witnessing(self._training, folder, self._data, self._start)
        everyones = self._ranks.exchange(self._found["data"]["train"])
        self._found["is_shared"] = all(theirs == everyones[0] for theirs in everyones)
        if self._saved:
            self._judge(self._changed_numbers() or self._changed_keywords() or self._changed_length())
        if self._has_warned:
            witnessing.expect_nothing()
        self._judge(witnessing.rehearsal_differences())
        folder.record.note_evidence(json.dumps(self._found))
        if witnessing.expects_update:
            self._watch(True)
        elif loop_of(self._module).has_work():
            self.confirm()
            if self._start and (not witnessing.has_compared or self._goes_on_anyway):
                self.note_save(self._start)

    def _changed_keywords(self) -> list[Difference]:
        if self._is_own_module:
            return []
        restored = self._training.setup.unsaved_state.loaded_names()
        return self._folder.initial_weights.keyword_differences(self._saved["weights"], restored)

    def _changed_numbers(self) -> list[Difference]:
        """Compare the first values of attributes that the checkpoint has since replaced, where the step reads them."""
        if self._has_other_limits or self._rank_ratio != 1:  # A hook may work a number out from those.
            return []
        before, now = self._saved["numbers"], self._found["numbers"]
        restored = self._training.setup.unsaved_state.loaded_names()
        mine = {name: now[name] for name in now if name in restored and before.get(name, now[name]) != now[name]}
        for name, value in self._ranks.exchange(mine)[0].items():
            if self._witnessing.is_affected_by_numbers({name: before[name]}, {name: value}):
                return [Difference(f"{name} began as {before[name]:.6g} and now begins as {value:.6g}", name, [value])]
        return []

    def _changed_length(self) -> list[Difference]:
        """Where a sibling can be had, a longer run is another one if its schedule would be stretched."""
        is_inferred = any(isinstance(one, Schedule) and one.is_inferred for one in self._trainer.lr_scheduler_configs)
        if self._folder.options.on_change != "new" or not is_inferred or not self._has_other_limits:
            return []
        text = "its schedule was made for another max_epochs or max_steps"
        return [Difference(text, "limits", [float(limit or 0) for limit in self._found["limits"]])]

    # Witnesses

    def note_save(self, checkpoint: str) -> None:
        self._witnessing.note_save(checkpoint)
        self._watch(True)

    def _watch(self, is_watching: bool) -> None:
        self.is_watching = self._training.updater.is_watched = is_watching

    def see_batch(self, batch: Batch) -> None:
        self._witnessing.see_batch(batch)

    def see_update(self, update: Update, manual_losses: Sequence[Tensor]) -> None:
        taken = self._witnessing.take_update(update, manual_losses)
        self._watch(False)
        if self._folder.is_unconfirmed:
            self._has_used_data = any(map(holds_iterator, self._training.data.parts))
            self._judge(self._witnessing.update_differences(taken))
            self.confirm()
        self._witnessing.write_update(taken)

    def note_end(self) -> None:
        self._data.note_end_of_training()
        self._witnessing.write_rehearsal()
