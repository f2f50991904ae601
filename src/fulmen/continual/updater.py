"""`ModelUpdater`: load the state, train on new and remembered data, and commit."""

import contextlib
import copy
import hashlib
import inspect
import random
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import IterableDataset

from fulmen._support import config, files, messages, rng
from fulmen._support.names import listing
from fulmen.continual import report
from fulmen.continual import state as states
from fulmen.continual.memory import POLICIES
from fulmen.continual.mixing import Transform, Transforms, UpdateData
from fulmen.continual.samples import Packed, Packer, Unpacked, fingerprint
from fulmen.continual.state import State
from fulmen.continual.weights import load_all
from fulmen.data.datamodule import DataModule, check_dataset
from fulmen.engine.engine import require_engine
from fulmen.engine.fsdp_checkpoints import whole_weights
from fulmen.module import Module
from fulmen.optim.settings import settings_of
from fulmen.optim.spec import parse_optim
from fulmen.run.fit import fit_wired, parse_fit_options
from fulmen.run.trainer import Wired, wire

_MOST_REPLAY = 0.9
_OF_THE_MACHINE = ("accelerator", "devices", "num_nodes", "strategy", "save_every", "keep_last")


class ModelUpdater:
    """Retrains a module on new data, replaying a memory of the old. A state folder changes only on success.

    Args:
        input_state_folder: The state to start from. None for the very first update.
        output_state_folder: Where the new state goes; it may be the same folder. None keeps it in memory.
        memory_size: How many samples to remember. 0 is plain fine-tuning.
        memory_fraction: Their share of a batch. None: the past data's share of all data seen, at most 0.9.
        memory: "reservoir", "sliding_window" or "class_balanced".
        label_of: A sample's class, for "class_balanced". Default: its second item, or its "label".
        max_val_samples, max_val_tasks: How much validation data is kept: per task, and for how many of the latest.
        train_transform, test_transform, memory_transform: For a sample's input. Memory defaults to training's.
        train_target_transform, test_target_transform, memory_target_transform: The same for its target.
        **fit_options: For `fulmen.fit`, such as `max_epochs`, `monitor`, `patience` and any Trainer flag.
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
        require_engine(module)
        self.module = module
        self._input = config.optional_folder(input_state_folder, "input_state_folder")
        self._output = config.optional_folder(output_state_folder, "output_state_folder")
        self._memory_size = config.whole_number(memory_size, "memory_size", minimum=0)
        self._fraction = (
            None if config.is_none(memory_fraction) else config.number(memory_fraction, "memory_fraction", 0)
        )
        if self._fraction and (self._fraction >= 1 or not self._memory_size):
            raise ValueError(f"memory_fraction: must be below 1, and needs a memory_size; got {memory_fraction!r}.")
        self._policy, self._label_of = config.choice(memory, "memory", POLICIES), label_of
        self._max_val_samples = config.whole_number(max_val_samples, "max_val_samples")
        self._max_val_tasks = config.whole_number(max_val_tasks, "max_val_tasks")
        self._for_training = Transforms(train_transform, train_target_transform)
        self._for_testing = Transforms(test_transform, test_target_transform)
        self._for_memory = Transforms(
            memory_transform or train_transform, memory_target_transform or train_target_transform
        )
        self._train_collate, self._test_collate = train_collate_fn, test_collate_fn or train_collate_fn
        self._batch_size = config.count_or_auto(batch_size, "batch_size")
        self._num_workers = config.count_or_auto(num_workers, "num_workers", minimum=0)
        if "run_dir" in fit_options:
            raise ValueError("run_dir: an update runs inside output_state_folder. Leave it out.")
        self._fit_options = fit_options
        self._options, _ = parse_fit_options(".", fit_options, also_known=inspect.signature(ModelUpdater).parameters)
        self._packer = Packer()
        self._state: State | None = None  # The latest that this object has loaded or made.
        self._has_committed = False
        self._module_is_current = False  # Whether it holds that state's weights.

    @property
    def history(self) -> list[dict[str, Any]]:
        """One dict per update so far, oldest first."""
        state = self._state or (self._input and states.load(self._input))
        return copy.deepcopy(state.history) if state else []

    def update(self, train_dataset: Any, val_dataset: Any = None, task_id: str | int | None = None) -> Module:
        """Train on the new data, and return the module. Calling it again after a failure resumes exactly.

        `task_id` defaults to the update's number, from 0.
        """
        datasets = self._checked(train_dataset, val_dataset)
        pointer = states.pointer_of(self._output) if self._output else None
        base, in_output = self._read_states()
        data_id = fingerprint(self._packer, datasets)
        task = task_id if task_id is None or type(task_id) is int else str(task_id)
        done = next((s for s in (in_output, base) if s and _repeats_last(s, task, data_id, base)), None)
        if done is None and in_output and in_output.lineage != base.lineage[: len(in_output.lineage)]:
            raise ValueError(
                f"{self._output} holds updates that the input lacks, and they would be lost. To go on from them, "
                "pass it as input_state_folder too; otherwise choose another output_state_folder."
            )
        task = len(base.history) if task is None else task
        update_id = done.lineage[-1] if done else self._identify(base, task, data_id)
        with self._workplace(update_id, pointer) as wired:
            self._take_up(done or base)
            if done and (done is in_output or not self._output):
                messages.info(f"Task {done.history[-1]['task_id']!r} with this data is the last update already.")
            else:
                facts = {"id": update_id, "task_id": task, "data": data_id}
                self._commit(done or self._train(wired, base, facts, train_dataset, val_dataset), wired)
            if self._output and wired.trainer.is_global_zero:
                states.tidy(self._output)
                states.remove_unfinished(self._output, update_id if done else None)
        self._has_committed = True
        return self.module

    def _checked(self, train: Any, val: Any) -> list[Any]:
        given = {"train_dataset": train} | ({} if val is None else {"val_dataset": val})
        for name, dataset in given.items():
            check_dataset(dataset, name)
            if isinstance(dataset, IterableDataset):
                raise ValueError(f"{name}: an update reads its data more than once. Turn the stream into a list.")
        if val is None and self._options.patience is not None:
            raise ValueError("patience: needs validation data. Pass val_dataset.")
        return list(given.values())

    def _read_states(self) -> tuple[State, State | None]:
        """The one to start from, and the one in the output folder."""
        in_output = states.load(self._output) if self._output and states.has_state(self._output) else None
        if in_output and (self._has_committed or self._input == self._output):
            return in_output, in_output
        if self._input and not self._has_committed:
            return states.load(self._input), in_output
        return self._state or State(whole_weights(self.module)), in_output

    def _identify(self, base: State, task: str | int, data_id: str) -> str:
        """Only a call with the same past, data and settings may resume an unfinished update."""
        options = {
            name: value
            for name, value in sorted(self._fit_options.items())
            if isinstance(value, int | float | str) and name not in _OF_THE_MACHINE
        }
        optim = [settings_of(entry) for entry in parse_optim(self.module.optim)]
        shapes = [] if base.history else [(name, getattr(t, "shape", None)) for name, t in base.weights.items()]
        settings = (options, optim, shapes, self._memory_size, self._fraction, self._batch_size)
        return hashlib.sha256(ascii((base.lineage, task, data_id, settings)).encode()).hexdigest()[:16]

    @contextlib.contextmanager
    def _workplace(self, update_id: str, pointer: bytes | None) -> Iterator[Wired]:
        with contextlib.ExitStack() as stack:
            folder = self._output or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            # A Trainer changes these, and every update has a new one.
            own = {
                name: copy.deepcopy(self._fit_options[name]) for name in {"strategy", "plugins"} & {*self._fit_options}
            }
            wired = wire(*parse_fit_options(states.unfinished(folder, update_id), self._fit_options | own))
            if self._output and wired.trainer.is_global_zero:
                stack.enter_context(files.FolderLock(folder))
                if states.pointer_of(folder) != pointer:
                    raise RuntimeError(f"Another writer has just changed {folder}. Run this update again.")
            yield wired
            wired.trainer.strategy.barrier()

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

    def _train(self, wired: Wired, base: State, facts: dict[str, Any], train: Any, val: Any) -> State:
        module, task, seed = self.module, facts["task_id"], self._options.seed
        if any((update["task_id"], update["data"]) == (task, facts["data"]) for update in base.history):
            messages.warn(f"An earlier update had task {task!r} with the same data. It is trained on again.")
        memory = base.memory
        if self._memory_size:  # Now, so that a sample with no class is refused before training.
            policy = {"size": self._memory_size, "policy": self._policy, "label_of": self._label_of}
            memory = memory.after(train, self._packer, seed=seed or 0, **policy)  # type: ignore[arg-type]
        validation, fraction = self._validation_after(base, task, val), self._replay_fraction(base, len(train))
        data = UpdateData(
            self._for_training.over(train),
            self._for_memory.over(Unpacked(base.memory.samples, self._packer)),
            None if val is None else self._for_testing.over(val),
            fraction=fraction,
            mixing_seed=rng.derive_seed(seed, facts["data"]),
            collate_val=self._test_collate,
            collate_fn=self._train_collate,
            batch_size=self._batch_size,
            num_workers=self._num_workers,
        )
        with self._undone_on_failure(base):
            module.task_id = task
            if seed is not None:
                rng.seed_all(seed)
            module.on_update_start()
            result = fit_wired(wired, module, data)
            notes = module.on_update_end()
            weights = whole_weights(module)
            if broken := [name for name, t in weights.items() if isinstance(t, Tensor) and t.isnan().any()]:
                raise FloatingPointError(f"The update left NaN in {listing(broken)}, so it is not kept.")
            tasks = {
                str(name): self._evaluate(result.trainer, name, kept, data.batch_size) for name, kept in validation
            }
        update = {
            **facts,
            "train_size": len(train),
            "val_size": 0 if val is None else len(val),
            "memory_size": len(memory.samples),
            "memory_fraction": fraction,
            "steps": wired.keeper.record.steps_completed,
            "seconds": wired.keeper.record.seconds,
            "finished_at": datetime.now(UTC).isoformat(timespec="seconds"),
            "stop_reason": result.stop_reason,
            "metrics": result.metrics,
            **report.scores(module, tasks, base.history, fresh=None if val is None else str(task)),
            "notes": config.plain(notes),
        }
        return State(weights, [*base.history, update], memory, validation)

    def _commit(self, state: State, wired: Wired) -> None:
        if self._output and wired.trainer.is_global_zero:
            states.commit(self._output, state, report.as_markdown(state.history[-1]), wired.keeper.options.run_dir)
        self._state, self._module_is_current = state, True
        messages.info(report.for_console(state.history[-1]))

    @contextlib.contextmanager
    def _undone_on_failure(self, base: State) -> Iterator[None]:
        self._module_is_current = False
        try:
            yield
        except Exception:
            with contextlib.suppress(ValueError):  # A head that has grown, and no hook that takes it back.
                self._take_up(base)
            raise

    def _replay_fraction(self, base: State, new: int) -> float:
        if not (self._memory_size and base.memory.samples):
            return 0.0
        past = sum(update["train_size"] for update in base.history)
        return min(_MOST_REPLAY, past / (past + new)) if self._fraction is None else self._fraction

    def _validation_after(self, base: State, task: str | int, val: Any) -> list[tuple[str | int, list[Packed]]]:
        if val is None:
            return base.validation[-self._max_val_tasks :]
        indices = sorted(random.Random(0).sample(range(len(val)), min(len(val), self._max_val_samples)))
        others = [(name, kept) for name, kept in base.validation if str(name) != str(task)]
        return [*others, (task, list(self._packer.read(val, indices)))][-self._max_val_tasks :]

    def _evaluate(
        self, trainer: Trainer, task: str | int, kept: list[Packed], batch_size: int | str
    ) -> dict[str, float]:
        dataset = self._for_testing.over(Unpacked(kept, self._packer))
        data = DataModule(val=dataset, batch_size=batch_size, collate_fn=self._test_collate, seed=0)
        trainer.loggers, self.module.validated_task_id = [], task  # The run's curves have no place for these.
        try:
            return dict(*trainer.validate(self.module, data, verbose=False))
        finally:
            self.module.validated_task_id = None


def _repeats_last(state: State, task: str | int | None, data_id: str, base: State) -> bool:
    if not state.history or base.lineage not in (state.lineage, state.lineage[:-1]):
        return False
    last = state.history[-1]
    return (str(last["task_id"]), last["data"]) == (str(len(state.history) - 1 if task is None else task), data_id)
