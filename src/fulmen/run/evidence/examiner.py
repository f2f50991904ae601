"""Gathers a run's evidence as it starts and trains, and compares it with that of the checkpoint's run."""

import json
import pickle
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from lightning.pytorch import LightningModule
from torch import Tensor

from fulmen._support import lightning, messages
from fulmen._support.compare import digest
from fulmen.engine import rehearsal
from fulmen.engine.batch import Batch
from fulmen.engine.engine import engine_of, loop_of
from fulmen.engine.examiner import Examiner
from fulmen.engine.optimization.lr_schedules import Schedule
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.optimization.update import Update
from fulmen.engine.training import Training
from fulmen.run.evidence import rates, witness
from fulmen.run.evidence.data import DataEvidence
from fulmen.run.evidence.sketch import Difference, are_close, glance, sketch
from fulmen.run.evidence.undoing import Undo
from fulmen.run.evidence.witness import Values, WitnessFile
from fulmen.run.folder import RunFolder

# The runs that have trained or loaded each module in this process. It no longer has their initial weights.
_runs_of: weakref.WeakKeyDictionary[LightningModule, set[str | None]] = weakref.WeakKeyDictionary()


class OtherRun(Exception):
    """Raised on all ranks when the folder's run is not this call's."""

    def __init__(self, differences: Sequence[Difference]) -> None:
        super().__init__("; ".join(difference.text for difference in differences))
        self.differences = list(differences)


def note_weights_of_run(module: LightningModule, run_id: str | None) -> None:
    _runs_of.setdefault(module, set()).add(run_id)


class RunExaminer(Examiner):
    """Serves one fit. Rank 0's evidence decides for all."""

    def __init__(self, folder: RunFolder, module: LightningModule, report: Callable[[str], None]) -> None:
        """`report` is told the differences under `on_change="warn"`."""
        self._folder, self._module, self._report = folder, module, report
        self._trainer, self._ranks, record = module.trainer, engine_of(module).run.ranks, folder.record
        is_resuming = folder.start is not None and not folder.is_branching
        is_resuming &= str(self._trainer.ckpt_path) == str(folder.start)  # The user may have given another.
        self._saved: dict[str, Any] = json.loads(record.evidence) if is_resuming and record.evidence else {}
        self._file = WitnessFile(folder.path)
        self._start = folder.start.name if folder.start and is_resuming else None
        found = self._ranks.exchange(self._file.read().get(self._start or ""))[0]
        self._expected = found if found and found["run"] == record.id else None
        self._has_other_ranks = record.recipe.get("devices", self._ranks.size) != self._ranks.size
        self._limits = [self._trainer.max_epochs, self._trainer.max_steps]
        self._found: dict[str, Any] = {"limits": self._limits}
        self._undo: Undo | None = None
        self._data: DataEvidence | None = None
        self._has_seen_weights = self._has_matched = False
        self._waiting: list[str] = []  # The checkpoints whose witness is the next update.
        self._glances: list[str] = []  # Of that update's batches.
        self._at_restore: tuple[dict[str, bool], object] = ({}, None)
        self.has_evidence = bool(self._saved)

    @property
    def _training(self) -> Training:
        return loop_of(self._module).training

    def _judge(self, differences: Sequence[Difference]) -> None:
        """Go on unless rank 0 has found differences."""
        if not (differences := self._ranks.exchange(differences)[0]):
            return
        if self._folder.options.on_change == "warn":
            self._expected = None
            self._report("; ".join(difference.text for difference in differences))
            return
        self._leave(differences)

    def _leave(self, differences: Sequence[Difference]) -> NoReturn:
        if loop := engine_of(self._module).loop:
            loop.training.data.changes.undo()
            loop.training.evaluation_weights.eval()
        if self._undo:
            self._undo.apply()
        if self._folder.verdict_path and self._trainer.local_rank == 0:
            self._folder.verdict_path.write_bytes(pickle.dumps(list(differences)))
        self._trainer.strategy.barrier()
        raise OtherRun(differences)

    # The start

    def see_weights(self, *, is_last_look: bool) -> None:
        if self._has_seen_weights:
            return
        weights, options = self._folder.initial_weights, self._folder.options
        weights.look_at(self._module)
        if not is_last_look:
            return
        self._has_seen_weights, runs = True, _runs_of.get(self._module, set())
        is_known = self._folder.record.id in runs
        self._found["weights"] = self._saved["weights"] if is_known and self._saved else weights.describe()
        if self._saved and not is_known and not self._folder.record.parent:
            is_loaded = bool(runs) or getattr(self._module, "_has_own_weights", False)
            known = {"has_own_seed": options.seed is not None, "saves_frozen": options.save_frozen}
            self._judge(weights.differences(self._saved["weights"], is_loaded=is_loaded, **known))
        if self._folder.start and (self._saved or self._folder.is_taken) and options.on_change != "warn":
            self._undo = Undo(self._module)

    def see_optimizers(self, optimizers: Sequence[ManagedOptimizer], returned: Any) -> None:
        self._found |= rates.describe(self._module, optimizers, returned)
        options = self._folder.options
        if not self._saved or options.resume_hparams == "config" or self._has_other_ranks:
            return
        sections = ["optimizers"]
        if self._limits == self._saved["limits"] or options.on_change == "new":  # A schedule may follow the limit.
            sections.append("schedules")
        found = [one for name in sections for one in rates.differences(self._saved[name], self._found[name])]
        if options.on_change == "warn":  # The run goes on with the checkpoint's settings. The engine names `optim`'s.
            self._found |= {name: self._saved[name] for name in sections}
            found = [] if any(managed.entry for managed in optimizers) else found
        self._judge(found[:1])

    def see_data(self) -> None:
        self._data = DataEvidence(self._training)
        self._data.require_same_on_all_ranks()
        self._found["data"] = found = self._data.describe()
        if not self._saved:
            return
        saved = self._saved["data"]
        self._found["data"] = {key: found[key] or saved[key] for key in found}
        is_split_by_user = self._has_other_ranks and not self._saved.get("is_shared")
        self._judge([] if is_split_by_user or self._ranks.own else self._data.differences(saved))
        if self._folder.options.on_change != "warn":
            self._found["data"] = {key: saved[key] or found[key] for key in found}

    def see_restored(self) -> None:
        training, folder = self._training, self._folder
        self._at_restore = (training.flags.read(), training.setup.unsaved_state.unsaved_signature())
        everyones = self._ranks.exchange(self._found["data"]["train"])
        self._found["is_shared"] = all(theirs == everyones[0] for theirs in everyones)
        if self._saved:
            self._judge(self._changed_keywords() or self._changed_length())
        if self._expected and self._expected["kind"] == "rehearsal":
            self._judge(self._rehearsal_differences(self._expected))
            self._expected, self._has_matched = None, True
        folder.record.note_evidence(json.dumps(self._found))
        if self._expected:
            self._watch(True)
        elif loop_of(self._module).has_work():
            self.confirm()
            if self._start and (not self._has_matched or folder.options.on_change == "warn"):
                self.note_save(self._start)

    def _changed_keywords(self) -> list[Difference]:
        if self._folder.record.id in _runs_of.get(self._module, ()):
            return []
        restored = self._training.setup.unsaved_state.loaded_names()
        return self._folder.initial_weights.keyword_differences(self._saved["weights"], restored)

    def _changed_length(self) -> list[Difference]:
        """Where a sibling can be had, a longer run is another one if its schedule would be stretched."""
        is_inferred = any(isinstance(one, Schedule) and one.is_inferred for one in self._trainer.lr_scheduler_configs)
        if self._folder.options.on_change != "new" or not is_inferred or self._limits == self._saved["limits"]:
            return []
        text = "its schedule was made for another max_epochs or max_steps"
        return [Difference(text, "limits", [float(limit or 0) for limit in self._limits])]

    def confirm(self) -> None:
        """Take the folder's run for this call's, and begin to write to the folder."""
        folder = self._folder
        if not folder.is_unconfirmed:
            return
        if folder.is_taken and self._has_matched:
            raise RuntimeError(f"{folder.path} is in use by another start of this run. Wait for it.")
        if folder.is_taken:
            self._leave([Difference("it is in use", "in use", [])])
        self._undo = None
        if self._trainer.is_global_zero and not folder.is_trial:  # Later checkpoints will be made again.
            self._file.keep_only([] if folder.options.on_change == "warn" else folder.record.names_kept())
        folder.confirm()
        note_weights_of_run(self._module, folder.record.id)

    # The first update after a checkpoint

    def note_save(self, checkpoint: str) -> None:
        self._waiting.append(checkpoint)
        self._watch(True)

    def _watch(self, is_watching: bool) -> None:
        self.is_watching = self._training.updater.is_watched = is_watching

    def see_batch(self, batch: Batch) -> None:
        self._glances.append(glance(batch.data))

    def see_update(self, update: Update, manual_losses: Sequence[Tensor]) -> None:
        training, expected = self._training, self._expected
        losses = update.loss if isinstance(update.loss, dict) else {"": update.loss}
        now = _named([*map(float, manual_losses), *losses.values()], list(update.grad_norms.values()))
        mine = [self._glances, training.runner.splitter.size, witness.generator_of(self._module.device)]
        conditions = digest(self._ranks.exchange(digest(mine)))
        self._glances, self._expected = [], None
        self._watch(False)
        if expected and expected["conditions"] == conditions:
            if self._folder.options.resume_hparams == "config":  # All but the first loss may follow from `optim`.
                now = dict(list(now.items())[:1])
            self._judge(self._differences(expected["values"], now, conditions))
            self._has_matched = True
        self.confirm()
        self._write({"kind": "update", "conditions": conditions, "values": now})

    def _write(self, found: dict[str, Any]) -> None:
        record, names, self._waiting = self._folder.record, self._waiting, []
        if names and self._trainer.is_global_zero:
            self._file.add({"run": record.id, **found}, names)
            if self._file.is_long:
                self._file.keep_only(record.names_kept())

    def _differences(self, before: Values, now: Values, test: str) -> list[Difference]:
        """Compare two witnesses. A step that differs even from itself, whatever the seed, gives no evidence."""
        tolerance = witness.tolerance_of(self._trainer)
        if not (names := self._ranks.exchange(witness.differing(before, now, tolerance))[0]):
            return []
        first, second = self._rehearse()[0], self._rehearse()[0]
        if self._ranks.exchange(witness.differing(first, second, tolerance / 3))[0]:
            messages.warn_once(
                "The training step gives other values from one call to the next, whatever the seed. So the run cannot "
                "tell whether it has changed, and cannot be resumed to the bit."
            )
            return []
        return [witness.as_difference(names[0], before, now, f"{self._start} {test}", tolerance)]

    # Where no update follows

    def note_end(self) -> None:
        """Rehearse for the checkpoint that has just been saved, since no update will follow it."""
        training, (flags, unsaved) = self._training, self._at_restore
        if self._data:
            self._data.note_end_of_training()
        is_restorable = training.setup.unsaved_state.unsaved_signature() == unsaved
        self._waiting = self._waiting[-1:]
        if self._waiting and all(self._ranks.exchange(is_restorable)):
            values, batches = self._rehearse()
            changed = {key: is_on for key, is_on in training.flags.read().items() if flags.get(key, True) != is_on}
            found = {"values": values, "batches": batches, "flags": changed, "limits": self._limits}
            self._write({"kind": "rehearsal", "conditions": self._rehearsal_conditions(), **found})
        if self._trainer.is_global_zero:
            self._file.keep_only(self._folder.record.names_kept())

    def _rehearsal_conditions(self) -> str:
        return f"{witness.generator_of(self._module.device)}, {self._ranks.size} ranks"

    def _rehearse(self, flags: dict[str, bool] | None = None) -> tuple[Values, dict[str, list[float]]]:
        """Return the values of a training step and of a validation step, and the sketches of their batches."""
        assert self._data is not None
        training, monitor = self._training, self._folder.options.monitor
        batches = {split: self._data.batch(split) for split in ("train", "val")}
        has_all = self._ranks.exchange([batch is not None for batch in batches.values()])
        values: Values = {}
        with rehearsal.rehearsing(training):
            training.flags.set(flags or {})
            if all(theirs[1] for theirs in has_all) and self._trainer.enable_validation:
                for name, value in _attempt(rehearsal.validation_step, training, batches["val"], {}).items():
                    if not name or name == monitor or "loss" in name:
                        values[f"a validation {name.removeprefix('val_') or 'loss'}"] = value
            if all(theirs[0] for theirs in has_all):
                values = _named(*_attempt(rehearsal.training_step, training, batches["train"], ([], []))) | values
        return values, {split: sketch(batch) for split, batch in batches.items()}

    def _rehearsal_differences(self, expected: dict[str, Any]) -> list[Difference]:
        if expected["conditions"] != self._rehearsal_conditions():
            return []
        with lightning.with_limits(self._trainer, *expected["limits"]):  # The step may read them.
            now, batches = self._rehearse(expected["flags"])
            for split, before in expected["batches"].items():
                if not are_close(before, batches[split]):
                    now = {name: value for name, value in now.items() if ("validation" in name) != (split == "val")}
            return self._differences(expected["values"], now, "rehearsal")


def _attempt(step: Callable[[Training, Any], Any], training: Training, batch: Any, otherwise: Any) -> Any:
    """A step may need what only a hook or a whole batch gives it. Then there is no evidence."""
    try:
        return step(training, batch)
    except Exception:  # noqa: BLE001
        return otherwise


def _named(losses: Sequence[float | None], norms: Sequence[float]) -> Values:
    """Name values by their order, since the user's own names may change."""
    found = {"loss": [loss for loss in losses if loss is not None], "gradient norm": norms}
    return {
        f"a {word} (number {number + 1})" if number else f"a {word}": value
        for word, values in found.items()
        for number, value in enumerate(values[:4])
    }
