"""This file takes a witness for each checkpoint that a run saves, and compares the one that it starts from."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from fulmen._support import lightning
from fulmen._support.compare import digest
from fulmen.data.fingerprints import warn_of_unrepeatable
from fulmen.engine import rehearsal
from fulmen.engine.attribute_copy import Attributes
from fulmen.engine.batch import Batch
from fulmen.engine.optimization.update import Update
from fulmen.engine.training import Training
from fulmen.run.evidence import witness
from fulmen.run.evidence.data import DataEvidence
from fulmen.run.evidence.sketch import Difference, are_close, glance, sketch
from fulmen.run.evidence.witness import Values, WitnessFile
from fulmen.run.folder import RunFolder

_SPLITS = ("train", "val")


class Witnessing:
    """`Witnessing` serves one fit, from the moment at which it is restored. All ranks must make each call."""

    def __init__(self, training: Training, folder: RunFolder, data: DataEvidence, start: str | None) -> None:
        """`start` names the checkpoint that the run resumes from."""
        self._training, self._folder, self._data, self._start = training, folder, data, start
        self._trainer, self._ranks = training.trainer, training.ranks
        self._file = WitnessFile(folder.path)
        found = self._ranks.exchange(self._file.read().get(start or ""))[0]
        self._expected = found if found and found["run"] == folder.record.id else None
        self._waiting: list[str] = []  # The checkpoints whose witness is the next update.
        self._glances: list[str] = []  # Of that update's batches.
        self._flags, self._unsaved = training.flags.read(), training.setup.unsaved_state.unsaved_signature()
        self.has_compared = False

    @property
    def expects_update(self) -> bool:
        return self._expected is not None

    def expect_nothing(self) -> None:
        self._expected = None

    def _limits(self) -> list[Any]:
        return [self._trainer.max_epochs, self._trainer.max_steps]

    # The file

    def note_save(self, checkpoint: str) -> None:
        self._waiting.append(checkpoint)

    def _write(self, found: dict[str, Any]) -> None:
        names, self._waiting = self._waiting, []
        if names and self._trainer.is_global_zero:
            self._file.add({"run": self._folder.record.id, "limits": self._limits(), **found}, names)
            if self._file.is_long:
                self.keep_only(self._folder.record.names_kept())

    def keep_only(self, checkpoints: Sequence[str]) -> None:
        if self._trainer.is_global_zero and not self._folder.is_trial:
            self._file.keep_only(checkpoints)

    # The first update after a checkpoint

    def see_batch(self, batch: Batch) -> None:
        self._glances.append(glance(batch.data))

    def take_update(self, update: Update, manual_losses: Sequence[Tensor]) -> dict[str, Any]:
        """Return the witness that an update gives."""
        training, glances, self._glances = self._training, self._glances, []
        losses = update.loss if isinstance(update.loss, dict) else {"": update.loss}
        values = witness.named([*map(float, manual_losses), *losses.values()], list(update.grad_norms.values()))
        mine = [glances, training.runner.splitter.size, witness.generator_of(training.module.device)]
        return {"kind": "update", "conditions": digest(self._ranks.exchange(digest(mine))), "values": values}

    def update_differences(self, taken: Mapping[str, Any]) -> list[Difference]:
        expected, now, self._expected = self._expected, taken["values"], None
        if not expected or expected["conditions"] != taken["conditions"]:
            return []
        if self._folder.options.resume_hparams == "config":  # All but the first loss may follow from `optim`.
            now = dict(list(now.items())[:1])
        self.has_compared = True
        if not self._differing(expected["values"], now):
            return []
        if expected["limits"] != self._limits() and self._is_affected_by(self._old_limits(expected)):
            return []
        return self._differences(expected["values"], now, taken["conditions"])

    def write_update(self, taken: dict[str, Any]) -> None:
        self._write(taken)

    # Where no update follows

    def write_rehearsal(self) -> None:
        """Rehearse for the checkpoint that has just been saved, since no update will follow it."""
        training, self._waiting = self._training, self._waiting[-1:]
        is_restorable = training.setup.unsaved_state.unsaved_signature() == self._unsaved
        if self._waiting and all(self._ranks.exchange(is_restorable)):
            flags = {key: on for key, on in training.flags.read().items() if self._flags.get(key, True) != on}
            found = {"values": self._rehearse(), "flags": flags, "last_batch": training.last_batch}
            batches = {split: sketch(self._data.batch(split)) for split in _SPLITS}
            self._write({"kind": "rehearsal", "conditions": self._conditions(), "batches": batches, **found})
        self.keep_only(self._folder.record.names_kept())

    def rehearsal_differences(self) -> list[Difference]:
        """Repeat the checkpoint's rehearsal, if that is its witness."""
        if not (expected := self._expected) or expected["kind"] != "rehearsal":
            return []
        self._expected, self.has_compared = None, True
        if expected["conditions"] != self._conditions():
            return []
        same = [split for split in _SPLITS if are_close(expected["batches"][split], sketch(self._data.batch(split)))]
        splits, before = self._ranks.exchange(same)[0], expected["values"]
        with self._old_limits(expected):  # The step may read them.
            now = self._rehearse(splits, expected["flags"])
            if self._differing(before, now) and expected["last_batch"] and rehearsal.has_start_hooks(self._training):
                with self._after_start_hooks(expected["last_batch"]):
                    if not self._differing(before, self._rehearse(splits, expected["flags"])):
                        return []
            return self._differences(before, now, "rehearsal")

    @contextlib.contextmanager
    def _after_start_hooks(self, last_batch: Sequence[int]) -> Iterator[None]:
        """Have the start hooks set what no checkpoint holds, such as a callback's attribute that the step reads."""
        training = self._training
        attributes = Attributes(
            [*training.module.modules(), *rehearsal.owners_of_start_hooks(training), *training.data.parts]
        )
        try:
            rehearsal.call_start_hooks(training, last_batch, self._data.batch("train"))
            yield
        finally:
            attributes.put_back()

    def _conditions(self) -> str:
        return f"{witness.generator_of(self._training.module.device)}, {self._ranks.size} ranks"

    def _old_limits(self, expected: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
        return lightning.with_limits(self._trainer, *expected["limits"])

    def _rehearse(self, splits: Sequence[str] = _SPLITS, flags: dict[str, bool] | None = None) -> Values:
        """Return the values of a training step and of a validation step on the few samples."""
        training, monitor = self._training, self._folder.options.monitor
        batches = {split: batch for split in splits if (batch := self._data.batch(split)) is not None}
        on_all_ranks = set.intersection(*self._ranks.exchange(set(batches)))
        values: Values = {}
        with rehearsal.rehearsing(training):
            training.flags.set(flags or {})
            if "val" in on_all_ranks and self._trainer.enable_validation:
                for name, value in _attempt(rehearsal.validation_step, training, batches["val"], {}).items():
                    if not name or name == monitor or "loss" in name:
                        values[f"a validation {name.removeprefix('val_') or 'loss'}"] = value
            if "train" in on_all_ranks:
                found = _attempt(rehearsal.training_step, training, batches["train"], ([], []))
                values = witness.named(*found) | values
        return values

    # Comparing

    def is_affected_by_numbers(self, before: Mapping[str, float], now: Mapping[str, float]) -> bool:
        """Say whether the step gives other values with the one set of attributes than with the other."""
        unsaved = self._training.setup.unsaved_state
        with unsaved.with_numbers(now):
            return self._is_affected_by(unsaved.with_numbers(before)) and self._is_steady()

    def _is_affected_by(self, change: contextlib.AbstractContextManager[None]) -> bool:
        without = self._rehearse()
        with change:
            return bool(self._differing(without, self._rehearse()))

    def _is_steady(self) -> bool:
        return not self._differing(self._rehearse(), self._rehearse(), share=1 / 3)

    def _differing(self, before: Values, now: Values, share: float = 1) -> list[str]:
        return self._ranks.exchange(witness.differing(before, now, share * witness.tolerance_of(self._trainer)))[0]

    def _differences(self, before: Values, now: Values, test: str) -> list[Difference]:
        """Compare two witnesses. A step that differs even from itself, whatever the seed, gives no evidence."""
        if not (names := self._differing(before, now)):
            return []
        if not self._is_steady():
            warn_of_unrepeatable("training step")
            return []
        tolerance = witness.tolerance_of(self._trainer)
        mine = (
            [witness.as_difference(names[0], before, now, f"{self._start} {test}", tolerance)]
            if names[0] in now
            else []
        )
        return self._ranks.exchange(mine)[0]


def _attempt(step: Callable[[Training, Any], Any], training: Training, batch: Any, otherwise: Any) -> Any:
    """Try a step, which may need what only a hook or a whole batch gives it. If it fails, there is no evidence."""
    try:
        return step(training, batch)
    except Exception:  # noqa: BLE001
        return otherwise
