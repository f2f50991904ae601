"""`ModelUpdater` loads the state, trains on new and remembered data, and commits."""

import contextlib
import copy
import itertools
import operator
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from fulmen._support import files, messages, rng
from fulmen.checkpoint.weights import copied_weights, made_whole
from fulmen.continual import report, witness
from fulmen.continual import state as states
from fulmen.continual.learning import Learning
from fulmen.continual.mixing import Transform
from fulmen.continual.samples import Packer, fingerprint
from fulmen.continual.settings import parse_settings, short_hash
from fulmen.continual.state import State
from fulmen.continual.weights import load_all, require_only_tensors
from fulmen.data.datasets import check_dataset
from fulmen.module import Module
from fulmen.run.fit import parse_fit_options
from fulmen.run.parts import RunParts
from fulmen.run.trainer import build_run


class ModelUpdater:
    """A ModelUpdater retrains a module on new data, and replays a memory of the old. Its state changes only on success.

    Without folders, the state lives in this object over repeated calls of `update`. An epoch has the steps that the new
    data alone would take, so methods compare at equal cost. Samples are stored untransformed and without pickle, so
    they may nest only tuples, lists and dicts of tensors, arrays, numbers and texts. A module whose `get_extra_state`
    gives anything but tensors is refused.

    Args:
        module: The `fulmen.Module` to train, in place.
        input_state_folder: The state to start from, or None for the very first update. One that is missing, damaged, of
            a newer format or of another architecture is an error.
        output_state_folder: Where the new state goes. It may be the input, but must not hold updates that the input
            lacks. On several nodes it must be shared; without one, so must `TMPDIR`.
        memory_size: How many samples to remember. 0 is plain fine-tuning, and keeps an earlier memory unused. Room that
            you add is filled from the new data.
        memory_fraction: The remembered samples' share of every batch. None takes the past data's share of all data
            seen, up to 0.9.
        batch_size, num_workers: As for `DataModule`.
        memory: "reservoir" keeps a uniform draw from all data so far, "sliding_window" the latest samples, and
            "class_balanced" gives each class equal room.
        label_of: It returns a sample's class, for "class_balanced". The default is the sample's second item, or its
            "label", "labels" or "target".
        max_val_samples, max_val_tasks: How much validation data is kept: per task, and for how many of the latest.
        train_transform, test_transform, memory_transform: They get the input of a sample `(input, target, ...)`, or the
            whole of any other. The memory's defaults to training's.
        train_target_transform, test_target_transform, memory_target_transform: The same for its target.
        train_collate_fn, test_collate_fn: They make a batch of a list of samples. The second defaults to the first.
        **fit_options: For `fulmen.fit`, such as `max_epochs`, `monitor`, `patience` and any Trainer flag. `on_change`
            may be "error" or "warn", and `branch_from`, `save_frozen` and `mirror` are refused. Lightning's own
            callbacks, such as `EarlyStopping`, keep their state from one update to the next; `patience` does not.

    Example:
        updater = fulmen.ModelUpdater(module, output_state_folder="state", memory_size=1000, max_epochs=3)
        updater.update(train, val, task_id="January")
    """

    def __init__(
        self,
        module: Module,
        *,
        input_state_folder: str | Path | None = None,
        output_state_folder: str | Path | None = None,
        memory_size: int = 0,
        memory_fraction: float | None = None,
        batch_size: int | str = 32,
        num_workers: int | str = 0,
        memory: str = "reservoir",
        label_of: Callable[[Any], Any] | None = None,
        max_val_samples: int = 1000,
        max_val_tasks: int = 20,
        train_transform: Transform = None,
        train_target_transform: Transform = None,
        test_transform: Transform = None,
        test_target_transform: Transform = None,
        memory_transform: Transform = None,
        memory_target_transform: Transform = None,
        train_collate_fn: Callable[[list[Any]], Any] | None = None,
        test_collate_fn: Callable[[list[Any]], Any] | None = None,
        **fit_options: Any,
    ) -> None:
        self.module = module
        self._settings = parse_settings(ModelUpdater, **{n: v for n, v in locals().items() if n != "self"})
        self._input, self._output = self._settings.input, self._settings.output
        self._packer = Packer()
        self._state: State | None = None  # The latest that this object has loaded or made.
        self._has_committed = False
        self._trained: set[tuple[str, str]] = set()  # The tasks and data of this object's own updates.
        self._module_is_current = False  # Whether it holds that state's weights.

    @property
    def history(self) -> list[dict[str, Any]]:
        """A list with one dict per update so far, oldest first.

        Each has `task_id`, `train_size`, `val_size`, `memory_size`, `memory_fraction`, `steps`, `seconds`,
        `finished_at`, `stop_reason`, the run's `metrics`, the scores of all kept `tasks`, their `average`,
        `forgetting`, and the `notes` that `on_update_end` returned.
        """
        state = self._state or (self._input and states.load(self._input))
        return copy.deepcopy(state.history) if state else []

    def update(self, train_dataset: Any, val_dataset: Any = None, task_id: str | int | None = None) -> Module:
        """Train on the new data, and return the module. Calling it again after a failure resumes exactly.

        It reads the data once before training, to check and fingerprint it. A call that differs from an unfinished one
        starts from the committed state. A call that repeats a committed update does not train. If it has that update's
        `task_id` and data but other settings, it is refused, unless `on_change` is "warn". So is a call that comes
        while another job writes to the folder. Data that differs at each reading, whatever the seed, cannot be
        recognised, so with an output folder each later update of it needs a new `task_id`.

        An update is not committed if it skipped most of its steps, left NaN in the weights, or ended with a loss above
        both 10,000 and 10,000 times its first. If it skipped any step, samples that are not finite stay out of the
        memory.

        Args:
            train_dataset, val_dataset: The new samples, in anything with a length and indices.
            task_id: An int or a text that names them in the reports. The default is the update's number, from 0. One
                that comes again replaces its validation samples.

        Example:
            module = updater.update(train, val, task_id="February")
            print(updater.history[-1]["forgetting"])
        """
        with rng.left_as_found():
            return self._update(train_dataset, val_dataset, task_id)

    def _update(self, train_dataset: Any, val_dataset: Any, task_id: str | int | None) -> Module:
        data_id = fingerprint(self._packer, self._checked(train_dataset, val_dataset))
        pointer = states.pointer_of(self._output) if self._output else None
        base, in_output = self._read_states()
        done = next((state for state in (in_output, base) if state and _ends_with(state, task_id, data_id, base)), None)
        is_new_to_us = not done and task_id is not None and (str(task_id), data_id) not in self._trained
        if is_new_to_us and in_output and _has_update(in_output, task_id, data_id):
            done = in_output  # A loop over updates that is run again from its start.
        if in_output and not done:
            self._refuse_possible_retry(in_output, task_id, train_dataset, val_dataset)
        if in_output and done is not in_output and in_output.lineage != base.lineage[: len(in_output.lineage)]:
            raise ValueError(
                f"{self._output} holds updates that the input lacks, and they would be lost. To go on from them, "
                "pass it as input_state_folder too; otherwise choose another output_state_folder."
            )
        task, settings = _task_named(task_id, base.history), self._settings.digest(self.module)
        shapes = [] if base.history else [(name, getattr(t, "shape", None)) for name, t in base.weights.items()]
        update_id = done.lineage[-1] if done else short_hash((base.lineage, shapes, task, data_id, settings))
        with self._workplace(update_id, pointer) as parts:
            self._take_up(done or base)
            if done:
                self._refuse_other_recipe(done, task_id, data_id, train_dataset)
                _say_it_is_done(done.history[-1], task_id)
            else:
                learning = Learning(self.module, self._settings, self._packer, base, task, train_dataset, val_dataset)
                done = self._learn(learning, parts, {"id": update_id, "data": data_id, "settings": settings})
                self._trained.add((str(task), data_id))
            self._publish(done, parts, is_in_output=done is in_output)
            self._state, self._module_is_current = done, True
        self._has_committed = True
        return self.module

    def _refuse_other_recipe(self, done: State, task_id: str | int | None, data_id: str, train: Any) -> None:
        """Raise unless this call would have made the committed update that has its task and its data."""
        found = [one for one in done.history if one["data"] == data_id and str(task_id) == str(one["task_id"])]
        update, settings, module = (found or done.history)[-1], self._settings, self.module
        differences = []
        if update["settings"] != (settings.digest if "witness" in update else settings.digest_with_names)(module):
            differences.append("it had other settings, such as optim, hparams or a limit")
        elif update is done.history[-1] and update.get("witness"):
            differences += witness.differences(update["witness"], module, settings, train)
        if not differences:
            return
        text = f"Task {update['task_id']!r} with this data is committed already, and {'; '.join(differences)}."
        if settings.fit_options.on_change != "warn":
            raise ValueError(
                f"{text} To train on it again, give another task_id, or start from the earlier state with another "
                "output_state_folder. on_change='warn' takes the committed weights."
            )
        messages.warn(f"{text} To train with the new recipe, give another task_id.")

    def _refuse_possible_retry(self, committed: State, task_id: str | int | None, train: Any, val: Any) -> None:
        """Raise if the call may repeat a committed update, and its data differs at each reading and so cannot tell."""
        if not any(task_id is None or str(update["task_id"]) == str(task_id) for update in committed.history):
            return
        for name, dataset in (("train_dataset", train), ("val_dataset", val)):
            if dataset is not None and len(set(self._packer.read(dataset, [0, 0]))) > 1:
                raise ValueError(
                    f"{name} gives another sample at each reading, so this call cannot be told from a retry of an "
                    "update that is committed. Give a new update a new task_id, or move the randomness to "
                    "train_transform."
                )

    def _checked(self, train: Any, val: Any) -> list[Any]:
        given = {"train_dataset": train} | ({} if val is None else {"val_dataset": val})
        for name, dataset in given.items():
            check_dataset(dataset, name)
            if isinstance(dataset, IterableDataset):
                raise ValueError(f"{name}: an update reads its data more than once. Turn the stream into a list.")
        if val is None and self._settings.fit_options.patience is not None:
            raise ValueError("patience: needs validation data. Pass val_dataset.")
        if self._output:
            require_only_tensors(self.module)
        return list(given.values())

    def _read_states(self) -> tuple[State, State | None]:
        """Return the state to start from, and the one in the output folder."""
        in_output = states.load(self._output) if self._output and states.has_state(self._output) else None
        if in_output and (self._has_committed or self._input == self._output):
            return in_output, in_output
        if self._input and not self._has_committed:
            return states.load(self._input), in_output
        return self._state or State(made_whole(copied_weights(self.module))), in_output

    @contextlib.contextmanager
    def _workplace(self, update_id: str, pointer: bytes | None) -> Iterator[RunParts]:
        with contextlib.ExitStack() as stack:
            folder = self._output or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            # A Trainer changes these, and every update has a new one.
            given = self._settings.fit_keywords
            own: dict[str, Any] = {
                name: copy.deepcopy(given[name]) for name in ("strategy", "plugins") if name in given
            }
            if self._settings.fit_options.on_change != "warn":  # An unfinished update by other code begins again.
                own["on_change"] = "overwrite"
            parts = build_run(*parse_fit_options(states.unfinished(folder, update_id), given | own))
            if self._output and parts.trainer.is_global_zero:
                stack.enter_context(files.FolderLock(folder))
                if states.pointer_of(folder) != pointer:
                    raise RuntimeError(f"Another writer has just changed {folder}. Run this update again.")
            yield parts
            parts.trainer.strategy.barrier()

    def _take_up(self, state: State) -> None:
        """Give the module that state's weights, unless it has them."""
        module, is_known = self.module, self._state is not None and self._state.lineage == state.lineage
        if state.history:
            module.task_id = state.history[-1]["task_id"]
        if not (self._module_is_current if is_known else not state.history):
            self._module_is_current = False
            module.on_history_load(copy.deepcopy(state.history))
            load_all(module, state.weights)
        self._state, self._module_is_current = state, True

    def _learn(self, learning: Learning, parts: RunParts, identity: dict[str, str]) -> State:
        run_dir, task = parts.folder.path, learning.task
        if any((update["task_id"], update["data"]) == (task, identity["data"]) for update in learning.base.history):
            messages.info(f"An earlier update had task {task!r} with the same data. It is trained on again.")
        if run_dir.exists():
            messages.info(f"Resuming an unfinished update. To begin it again instead, delete {run_dir}.")
        self._module_is_current = False
        try:
            state = learning.run(parts, identity)
        except BaseException as error:
            if isinstance(error, FloatingPointError) and self._output and parts.trainer.is_global_zero:
                states.remove_unfinished(self._output, identity["id"])  # Resumed, it would only fail again.
            with contextlib.suppress(ValueError):  # A head that has grown, and no hook that takes it back.
                self._take_up(learning.base)
            raise
        messages.info(report.for_console(state.history[-1]))
        return state

    def _publish(self, state: State, parts: RunParts, *, is_in_output: bool) -> None:
        if self._output and parts.trainer.is_global_zero:
            last = state.history[-1]
            if not is_in_output:
                states.commit(self._output, state, report.as_markdown(last), parts.folder.path)
            states.tidy(self._output)
            # After a mere retry, another unfinished run may be the next update's.
            states.remove_unfinished(self._output, last["id"] if is_in_output else None)


def _task_named(given: Any, history: list[dict[str, Any]]) -> str | int:
    if given is None:
        taken = {str(update["task_id"]) for update in history}
        return next(number for number in itertools.count(len(history)) if str(number) not in taken)
    return operator.index(given) if hasattr(given, "__index__") else str(given)


def _ends_with(state: State, task_id: Any, data_id: str, base: State) -> bool:
    if not state.history or base.lineage not in (state.lineage, state.lineage[:-1]):
        return False
    *earlier, last = state.history
    return (str(last["task_id"]), last["data"]) == (str(_task_named(task_id, earlier)), data_id)


def _has_update(state: State, task_id: object, data_id: str) -> bool:
    return any((str(update["task_id"]), update["data"]) == (str(task_id), data_id) for update in state.history)


def _say_it_is_done(last: dict[str, Any], task_id: str | int | None) -> None:
    if task_id is not None and str(task_id) != str(last["task_id"]):
        messages.info(
            f"Task {task_id!r} with this data is committed already, and is passed over: the module gets the latest "
            "weights. To train on it again, give another task_id."
        )
        return
    messages.info(f"Task {last['task_id']!r} with this data is the last update already, so nothing is trained.")
