"""This file saves a run and restores it, side by side. `checkpoint/schema.py` has the layout.

Lightning saves the weights, torch's optimizer states and the callbacks. This file adds the rest. No random state is
saved, because every draw follows from the seed and the position.

A checkpoint always stands between two windows. If a callback saves inside one, what that window has moved so far is
replaced by how it stood at the window's start, and the resumed run trains on the window again.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torchmetrics import Metric

from fulmen._support import lightning, rng
from fulmen._support.metric_states import has_updates, joined_states, metric_state, set_metric_state
from fulmen._support.names import uncompiled
from fulmen._support.sharding import is_sharded
from fulmen._support.values import set_apart
from fulmen.checkpoint import format as checkpoint_format
from fulmen.checkpoint.schema import CallbackState, PendingState, RankState, SharedState, TrainingState, UpdaterState
from fulmen.checkpoint.snapshot import on_cpu
from fulmen.engine import keeping, lost_state, pruning
from fulmen.engine.attributes import own_numbers
from fulmen.engine.epoch_hooks import EpochHooks
from fulmen.engine.forward.snapshot import Snapshot, metrics_in_use
from fulmen.engine.logging.carried_sums import Sums
from fulmen.engine.module_state import states_of
from fulmen.engine.optimization.optimizer_states import match_states
from fulmen.engine.optimization.timing import UpdateSchedule
from fulmen.engine.optimization.updater import Updater
from fulmen.engine.parallel import passes
from fulmen.engine.progress import Progress
from fulmen.engine.training import Training

_BATCH_HOOKS = ("on_train_batch_start", "on_before_backward", "on_after_backward", "on_train_batch_end")
_VALIDATION_HOOKS = tuple(
    f"on_validation_{moment}" for moment in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end")
)


class _Moving(NamedTuple):
    """`_Moving` holds all that moves inside a window, but for the module's tensors, as it stood at one moment."""

    attributes: dict[str, Any]  # The module's numbers. For a window of several batches, all its layers' values.
    metrics: dict[str, Any]
    user_log: Sums
    trainer_settings: dict[str, Any]
    model: PendingState
    callbacks: dict[str, PendingState]
    objects: dict[str, Any]  # The states of the module's attributes that have one.
    callback_states: dict[str, Any]  # Those of the callbacks that have hooks for a batch.
    networks: dict[str, tuple[CallbackState, dict[str, Tensor]]]  # Callbacks' own, if they step inside the window.


def saved_training(checkpoint: Mapping[str, Any] | None) -> TrainingState | None:
    return checkpoint_format.own_part(checkpoint or {}).get("training")


class State:
    """`State` collects the state of a run's parts, and hands it back to them."""

    def __init__(self, training: Training, epoch_hooks: EpochHooks, checkpoint: dict[str, Any] | None) -> None:
        self._training, self._epoch_hooks = training, epoch_hooks
        self._module, self._ranks, self._progress = training.module, training.ranks, training.progress
        self._runners, self._settings = training.run.runners, training.run.settings
        self._checkpoint = checkpoint  # The one to resume from. It is let go of early, as its file may be mapped.
        self.is_restored = False
        self._metrics: dict[str, Metric] = {}
        self._tensors = Snapshot(self._module, spares_constants=True)
        self._window_start: _Moving | None = None  # None between two windows.
        self._saved: TrainingState | None = None  # Until the callbacks have fetched their parts.

    # Saving

    def save(self, checkpoint: dict[str, Any]) -> TrainingState:
        """Return the run's state, and correct Lightning's part of `checkpoint`. All ranks must call this."""
        training, progress, plan = self._training, self._progress, self._training.setup.plan
        moving, tensors = self._window_start or self._capture(), dict[str, Tensor | None]()
        if self._window_start:
            tensors = self._rewind(checkpoint, moving)
        elif training.trainer.training:
            training.flags.note()
        shared: SharedState = {
            "seed": training.seed,
            "progress": progress.state_dict(),
            "first_epoch": training.run_length.first_epoch,
            "model": training.updater.state_dict(),
            "callbacks": {
                name: moving.networks[name][0] if name in moving.networks else _state_of(one.updater)
                for name, one in training.callback_networks.items()
            },
            "shown": training.shown.state_dict(),
            "trainer_settings": training.trainer_settings.state_dict(moving.trainer_settings),
            "split_tests": dict(training.split_tests),
            "global_phases": sorted(training.global_phases, key=str),
            "masks": pruning.masks_of(self._module),
            "passes": plan and {"batch_size": plan.batch_size, **passes.arithmetic_of(self._module.device)},
        }
        unsaved = training.setup.unsaved_state
        unsaved.find_layers()
        objects = {name: one.state_dict() for name, one in unsaved.objects().items()}
        if self._window_start:
            objects |= moving.objects
        is_mid_epoch = progress.epoch_stage != "new"
        mine: RankState = {
            "data": training.data.loader.to_save(progress.data) if training.data.has_batches() else progress.data,
            "data_changes": training.data.changes.state_dict(),
            "model": self._without_copies_of_rank_0(moving.model, training.updater),
            "callbacks": moving.callbacks,
            "module": unsaved.state_dict(moving.attributes | tensors, objects),
            "metrics": moving.metrics if is_mid_epoch else self._without_logged(moving.metrics),
            "user_log": moving.user_log if is_mid_epoch else {},
            "micro_batch_sizes": {stage: one.splitter.size for stage, one in self._runners.items() if one.recovers},
            "epoch_start": self._epoch_hooks.found_at_start if is_mid_epoch else None,
            "counting": training.runner.counter.state_dict(),
            "set_by_forward": sorted(training.setup.validation_traces.of_training),
            "flags": training.flags.changes,
        }
        return {
            "shared": shared,
            "ranks": self._ranks.gather(on_cpu(mine) if self._ranks.size > 1 else mine, doing="saves a checkpoint"),
        }

    def _without_copies_of_rank_0(self, pending: PendingState, updater: Updater) -> PendingState:
        """Leave out pending gradients that rank 0 saves.

        After an update all ranks have the same, unless they are shards.
        """
        if self._ranks.own and not any(map(is_sharded, updater.accumulator.parameters())):
            return {**pending, "gradients": None}
        return pending

    def _without_logged(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Leave out the metrics that `self.log` has been given, which Lightning resets only after an epoch's hooks."""
        logged = {part for metric in lightning.logged_metrics(self._training.trainer) for part in metric.modules()}
        return {name: state for name, state in metrics.items() if self._metrics[name] not in logged}

    # Restoring

    def restore_position(self) -> None:
        """Find the seed and the position, and set the data up. The loop then knows whether anything is left to do."""
        training, trainer, checkpoint = self._training, self._training.trainer, self._checkpoint
        if saved := saved_training(checkpoint):
            progress = Progress(**saved["shared"]["progress"], data=self._own_part(saved["ranks"])["data"])
            first_epoch, seed = saved["shared"]["first_epoch"], saved["shared"]["seed"]
        else:
            is_foreign = checkpoint is not None and checkpoint_format.KEY not in checkpoint
            progress = Progress.of(trainer, may_be_mid_epoch=is_foreign)
            first_epoch, seed = 0 if is_foreign else progress.epoch, None
        vars(self._progress).update(vars(progress))  # The other parts hold this object.
        self._progress.write_to(trainer)
        seed = seed if self._settings.seed is None else self._settings.seed
        if seed is None:
            seed = self._ranks.exchange(rng.run_seed(as_under_ddp=training.setup.plan is not None))[0]
        training.seed, training.run_length.first_epoch = seed, first_epoch
        if saved and lightning.epochs_between_reloads(trainer):  # The loaders may follow from the module's state.
            training.setup.unsaved_state.load_state_dict(self._own_part(saved["ranks"])["module"], hooks_decide=True)
        training.data.set_up(seed, first_epoch)

    def restore(self) -> None:
        """Give each part its state back, or start it. Lightning has loaded the weights and torch's optimizer states."""
        training, checkpoint, self._checkpoint = self._training, self._checkpoint, None
        if saved := saved_training(checkpoint):
            self._restore_parts(saved)
        elif checkpoint and checkpoint_format.KEY not in checkpoint:  # It has only Lightning's count of steps.
            for managed in training.optimizers:
                managed.times_due = managed.steps_completed = self._progress.step // managed.frequency
                if managed.entry:
                    training.updater.schedules.resume(managed, {})
        elif not training.is_trial:
            training.updater.schedules.start()
        if checkpoint:
            for managed, state in zip(training.optimizers, checkpoint.get("optimizer_states", ()), strict=False):
                managed.mend_loaded_state(state)
        training.evaluation_weights.start(checkpoint_format.own_part(checkpoint or {}))
        self._saved, self.is_restored = saved, True
        self._metrics = metrics_in_use(self._module, "fit")

    def _restore_parts(self, saved: TrainingState) -> None:
        training, ranks = self._training, self._ranks
        shared, by_rank, mine = saved["shared"], saved["ranks"], self._own_part(saved["ranks"])
        training.data.changes.load_state_dict(mine["data_changes"])
        training.data.follow_changes()
        self._report_changes(saved, training.data.resume())
        self._restore_updater(training.updater, shared["model"], [one["model"] for one in by_rank])
        training.shown.load_state_dict(shared["shown"])
        pruning.prune_again(self._module, shared["masks"])
        training.global_phases.update(shared["global_phases"])
        if not self._settings.is_branch:  # A branch may have another loss, and other hooks.
            training.trainer_settings.load_state_dict(shared.get("trainer_settings", {}))
            training.split_tests.update(shared["split_tests"])
            training.runner.counter.load_state_dict(mine["counting"])
        training.setup.validation_traces.of_training.update(mine["set_by_forward"])
        self._restore_attributes(saved)
        training.carried_sums.load_state_dict([one["user_log"] for one in by_rank], ranks.own, ranks.size)
        for name, metric in metrics_in_use(self._module, "fit").items():
            states = [one["metrics"][name] for one in by_rank if name in one["metrics"]]
            if len(by_rank) == ranks.size and name in mine["metrics"]:
                set_metric_state(metric, mine["metrics"][name])
            elif len(by_rank) != ranks.size and states and not ranks.own:  # The first rank takes all of it over.
                set_metric_state(metric, joined_states(metric, states))
        for stage, size in mine["micro_batch_sizes"].items():
            if (runner := training.run.runner(stage)).recovers:
                runner.splitter.size = size
        self._epoch_hooks.found_at_start, training.flags.changes = mine["epoch_start"], mine["flags"]

    def refuse_lost_attributes(self) -> None:
        """Refuse to train on from a checkpoint that lacks something which training had changed in the module."""
        training, settings = self._training, self._settings
        if not self._saved or settings.is_diagnosis:
            return
        restored, has_hooks = set(training.run.set_by_load_hook), lost_state.saves_for_itself(self._module)
        if has_hooks:  # Nobody can see whether an object's own state has been loaded.
            restored.update(training.setup.unsaved_state.objects())
        problem = lost_state.describe((one["module"].get("left_out", {}) for one in self._saved["ranks"]), restored)
        if not (problem := max(self._ranks.exchange(problem))):
            return
        if not (settings.is_branch or settings.goes_on_anyway or has_hooks):
            raise ValueError(
                f"{problem} {lost_state.HOW_TO_KEEP} To go on without it, call fit with on_change='warn', or set it "
                "anew in on_load_checkpoint."
            )
        settings.report_change(problem)

    def _restore_attributes(self, saved: TrainingState) -> None:
        training, limits = self._training, saved["shared"]["model"]["schedules"]["limits"]
        is_other_run = len(saved["ranks"]) != self._ranks.size or limits != training.run_length.limits()
        training.setup.unsaved_state.load_state_dict(
            self._own_part(saved["ranks"])["module"], hooks_decide=is_other_run
        )

    @contextlib.contextmanager
    def around_start_hooks(self) -> Iterator[None]:
        """Keep `on_train_start` from logging again after a resume, and restore what it sets in the module."""
        training = self._training
        with contextlib.ExitStack() as stack:
            if self._saved:
                stack.enter_context(training.run.user_log.discarding())
            if self._saved and not self._settings.is_branch and training.hooks.has_users_listener("on_train_start"):
                stack.enter_context(keeping.weights(self._module))
            yield
        training.setup.unsaved_state.note_train_start()
        if self._saved:
            self._restore_attributes(self._saved)
            training.trainer_settings.apply_loaded()
        training.flags.begin(self._epoch_hooks.owners())

    def restore_callback(self, name: str, updater: Updater) -> None:
        """Restore or start the optimization of a network that a callback has just brought into the run."""
        if not (self._saved and (state := self._saved["shared"]["callbacks"].get(name))):
            updater.schedules.start()
            return
        states = [on_cpu(state["optimizer"], frozen=True)]
        match_states(updater.optimizers, state["updater"]["optimizers"], states, self._settings.keep_config)
        updater.optimizers[0].optimizer.load_state_dict(states[0])
        updater.optimizers[0].mend_loaded_state(states[0])
        self._restore_updater(updater, state["updater"], [one["callbacks"][name] for one in self._saved["ranks"]])

    def _restore_updater(self, updater: Updater, state: UpdaterState, pending: Sequence[PendingState]) -> None:
        updater.accumulator.load_state_dict(pending, was_summed=state["is_summed"])
        if changes := updater.load_state_dict(state, keep_config=self._settings.keep_config):
            self._settings.report_change(
                f"optim differs from the checkpoint's, and the run goes on with the checkpoint's: {'; '.join(changes)}."
                " To take the new settings, use fulmen.fit(..., resume_hparams='config')."
            )

    def _own_part(self, by_rank: Sequence[RankState]) -> RankState:
        """Return this rank's part. On another number of ranks, all take the first one's."""
        return by_rank[self._ranks.own if len(by_rank) == self._ranks.size else 0]

    def _report_changes(self, saved: TrainingState, of_data: list[str]) -> None:
        training, report = self._training, self._settings.report_change
        before, now = len(saved["ranks"]), self._ranks.size
        changes = [] if before == now else [f"{before} rank(s) and now has {now}"]
        if training.setup.plan and saved["shared"]["passes"]:  # The number of ranks is no change then.
            changes = passes.changes_since(saved["shared"], training.setup.plan, self._module.device, report)
        if changes := changes + of_data:
            place = "about the same place, so this epoch may repeat or skip samples"
            report(
                f"The run had {'; it had '.join(changes)}. It goes on from "
                f"{'the same sample' if training.data.loader.seeks_by_sample else place}, and will not match an "
                "unbroken run bit for bit."
            )

    # The start of the current window

    def begin_epoch(self) -> None:
        """List the module's buffers and metrics anew, since hooks and callbacks may have added some."""
        self._metrics, self._saved = metrics_in_use(self._module, "fit"), None
        self._tensors = Snapshot(self._module, spares_constants=True)
        self._training.setup.unsaved_state.find_layers()

    def mark_window_start(self, schedule: UpdateSchedule, *, in_full: bool = False) -> None:
        """Remember what the window will move. The user's `state_dict`s may be slow, so one batch does not ask them."""
        training = self._training
        self._tensors.take()
        moving = self._capture()
        if in_full or schedule.window > 1 or schedule.may_pass_over_windows:
            moving = self._with_users_state(moving, _BATCH_HOOKS)
        if schedule.may_pass_over_windows:
            for name, (network, updater) in training.callback_networks.items():
                moving.networks[name] = copy.deepcopy((_state_of(updater), network.state_dict()))
        self._window_start = moving

    def mark_validation_start(self) -> None:
        """Remember what a validation will gather. A run that is saved inside one does all of it again."""
        self._tensors.take()
        self._window_start = self._with_users_state(self._capture(), _VALIDATION_HOOKS)

    def _with_users_state(self, moving: _Moving, hooks: Sequence[str]) -> _Moving:
        listeners = self._training.hooks.listeners(*hooks, audience="callbacks")
        unsaved = self._training.setup.unsaved_state
        callbacks = {one.owner.state_key: one.owner for one in listeners}  # type: ignore[attr-defined]
        attributes = {name: set_apart(value) for name, value in unsaved.live().items()}
        objects = states_of(unsaved.objects())
        return moving._replace(attributes=attributes, objects=objects, callback_states=states_of(callbacks))

    def forget_metrics_of_window(self) -> None:
        """Put the torchmetrics back to the window's start, after its update was skipped."""
        assert self._window_start is not None
        for name, metric in self._metrics.items():
            if name in self._window_start.metrics:
                set_metric_state(metric, self._window_start.metrics[name])
            elif has_updates(metric):
                metric.reset()
        lightning.write_epoch_sums(self._training.trainer, self._window_start.user_log)

    def end_window(self) -> None:
        self._window_start = None

    def _capture(self) -> _Moving:
        training = self._training
        return _Moving(
            own_numbers(self._module),
            {name: metric_state(metric) for name, metric in self._metrics.items() if has_updates(metric)},
            training.carried_sums.state_dict(),
            training.trainer_settings.values(),
            training.updater.accumulator.state_dict(),
            {name: one.updater.accumulator.state_dict() for name, one in training.callback_networks.items()},
            {},
            {},
            {},
        )

    def _rewind(self, checkpoint: dict[str, Any], start: _Moving) -> dict[str, Tensor | None]:
        """Put the window's start into what Lightning has saved, and return the module's tensors as they were then."""
        weights, tensors = checkpoint["state_dict"], self._tensors.values()
        for name, (_, state) in start.networks.items():
            tensors |= {f"callbacks_modules.{name}.{key}": value for key, value in state.items()}
        for name in tensors.keys() & weights.keys():
            if tensors[name] is None:  # Forward has filled it since.
                del weights[name]
            else:
                weights[name] = tensors[name]
        checkpoint["callbacks"].update({key: state for key, state in start.callback_states.items() if state})
        return {uncompiled(name): tensor for name, tensor in tensors.items()}


def _state_of(updater: Updater) -> CallbackState:
    return {"updater": updater.state_dict(), "optimizer": updater.optimizers[0].optimizer.state_dict()}
