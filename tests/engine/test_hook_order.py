"""Every hook comes in the order, and with the arguments and counters, that Lightning's own loop gives it."""

import contextlib
import inspect
from dataclasses import dataclass, field

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core.hooks import CheckpointHooks, DataHooks, ModelHooks

import fulmen
from fulmen.engine.plain_module import take_any_module
from tests.helpers import batches, classify, is_a_trial, loader, mlp, sgd, trainer


def methods_of(*classes):
    return [name for cls in classes for name, _ in inspect.getmembers(cls, inspect.isfunction) if name[0] != "_"]


# A callback's state may be read at any time. Lightning refuses configure_sharded_model beside configure_model.
CALLBACK_HOOKS = [name for name in methods_of(lightning.Callback) if name not in ("state_dict", "load_state_dict")]
MODULE_HOOKS = [
    name for name in methods_of(ModelHooks, DataHooks, CheckpointHooks) if name != "configure_sharded_model"
]
AROUND_BACKWARD = ("forward", "on_before_zero_grad", "on_before_backward", "on_after_backward")


@dataclass
class Call:
    owner: str
    hook: str
    arguments: dict
    sees: dict
    is_automatic: bool = field(compare=False)


class Journal:
    """The calls of one run. `actions` maps a module's hook and a `total_batch_idx` to a function of the Trainer."""

    def __init__(self, actions):
        self.calls, self.actions, self.trainer, self.module = [], actions, None, None

    def note(self, owner, hook, arguments):
        running = self.trainer
        sees = {
            "global_step": running.global_step,
            "current_epoch": running.current_epoch,
            "is_last_batch": running.is_last_batch,
            "total_batch_idx": running.fit_loop.total_batch_idx,
            "stage": (running.state.fn, running.state.stage),
        }
        described = {name: self.describe(hook, name, value) for name, value in arguments.items()}
        self.calls.append(Call(owner, hook, described, sees, self.module.automatic_optimization))

    def describe(self, hook, name, value):
        """An argument as plain values, without the two documented differences in the loss."""
        if name in ("trainer", "pl_module", "optimizer"):
            return value is self.trainer or value is self.module or value is self.trainer.optimizers[0]
        if name == "batch":
            return [tensor.tolist() for tensor in value]
        if name == "outputs":
            is_divided = hook == "on_train_batch_end" and "run" not in vars(self.trainer.fit_loop)  # By Lightning's.
            factor = self.trainer.accumulate_grad_batches if is_divided else 1
            return value["loss"].item() * factor, value["preds"].tolist(), value["loss"].requires_grad
        if name == "loss":  # fulmen weighs it by the number of items.
            return value.shape, value.requires_grad
        if name == "checkpoint":
            return value["epoch"], value["global_step"]
        return repr(value)


def recording(base, hook, owner, journal):
    """An override that notes the call, and then does what the base class does."""
    signature = inspect.signature(getattr(base, hook))

    def override(self, *args, **kwargs):
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        journal.note(owner, hook, {name: value for name, value in bound.arguments.items() if name != "self"})
        if hook.endswith("_dataloader"):
            return loader(batches([4, 2, 3, 4, 5] if hook == "train_dataloader" else [3, 2], seed=len(hook)))
        result = getattr(base, hook)(self, *args, **kwargs)
        action = journal.actions.get((hook, journal.trainer.fit_loop.total_batch_idx))
        return action(journal.trainer) if action and owner == "module" else result

    return override


def forward(self, batch, stage):
    self.note_forward(batch)
    return classify(self, batch, stage)


class Automatic(lightning.LightningModule):
    """The oracle. Its rate is 0, since Lightning gives a short window less weight and the losses would then differ."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, batch, batch_idx):
        return forward(self, batch, "any")

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def calls_of(base, actions=None, *, evaluates=False, make_trainer=trainer, **flags):
    journal = Journal(actions or {})
    hooks = {hook: recording(base, hook, "module", journal) for hook in MODULE_HOOKS}

    def note_forward(self, batch):
        if not is_a_trial(self):
            journal.note("module", "forward", {"batch": batch})

    hooks["note_forward"] = note_forward
    keywords = {"forward": forward, "net": mlp(), "optim": sgd(0.0)} if base is fulmen.Module else {}
    journal.module = type("Recorded", (base,), hooks)(**keywords)
    hooks = {hook: recording(lightning.Callback, hook, "callback", journal) for hook in CALLBACK_HOOKS}
    callback, saver = type("Recorder", (lightning.Callback,), hooks)(), ModelCheckpoint(base.__name__)
    flags = {"max_epochs": 2, "accumulate_grad_batches": 2, "num_sanity_val_steps": 1, **flags}
    journal.trainer = make_trainer(callbacks=[callback, saver], **flags)
    with contextlib.suppress(InterruptedError):
        journal.trainer.fit(journal.module)
    if evaluates:
        journal.trainer.validate(journal.module, verbose=False)
        journal.trainer.test(journal.module, ckpt_path=saver.best_model_path, verbose=False)
        journal.trainer.predict(journal.module)
    return journal.calls


def assert_same_calls(found, expected):
    """The order is compared first, as a difference in it is the easier one to read."""
    assert [(call.owner, call.hook) for call in found] == [(call.owner, call.hook) for call in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == theirs


def stop(running):
    running.should_stop = True


def crash(running):
    raise InterruptedError


# An epoch has five batches, so with accumulation its last window is short.
CASES = {
    "two epochs": {},
    "no accumulation": {"accumulate_grad_batches": 1},
    "no short window": {"limit_train_batches": 4},
    "no validation": {"limit_val_batches": 0},
    "validation within an epoch": {"val_check_interval": 2},
    "validation every other epoch": {"check_val_every_n_epoch": 2},
    "evaluations afterwards": {"evaluates": True},
    "max_steps within an epoch": {"max_steps": 4},
    "max_steps at an epoch's end": {"max_steps": 3},
    "max_steps at a validation": {"max_steps": 2, "val_check_interval": 2},
    "should_stop after an update": {"actions": {("on_train_batch_end", 6): stop}},
    "should_stop at an epoch's end": {"actions": {("on_train_epoch_end", 4): stop}},
    "should_stop before min_epochs": {"actions": {("on_train_batch_end", 1): stop}, "min_epochs": 1},
    "on_train_batch_start returns -1": {"actions": {("on_train_batch_start", 2): lambda running: -1}},
    "an exception": {"actions": {("on_train_batch_start", 7): crash}},
}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("case", CASES)
def test_hooks_are_called_as_by_lightnings_own_loop(case):
    assert_same_calls(calls_of(fulmen.Module, **CASES[case]), calls_of(Automatic, **CASES[case]))


def with_fulmens_loop(**flags):
    """A run's own Trainer would save more often, and its checkpoint hooks would come on top."""
    take_any_module(made := trainer(**flags))
    return made


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("case", CASES)
def test_a_plain_modules_hooks_are_too(case):
    found = calls_of(Automatic, make_trainer=with_fulmens_loop, **CASES[case])
    assert_same_calls(found, calls_of(Automatic, **CASES[case]))


def test_a_validation_inside_a_window_waits_for_its_update():
    assert_same_calls(calls_of(fulmen.Module, val_check_interval=3), calls_of(Automatic, val_check_interval=4))


def test_a_stop_inside_a_window_waits_for_its_update():
    found = calls_of(fulmen.Module, {("on_train_batch_end", 2): stop})
    assert_same_calls(found, calls_of(Automatic, {("on_train_batch_end", 3): stop}))


def test_the_cases_reach_every_hook():
    calls = [call for case in ("evaluations afterwards", "an exception") for call in calls_of(Automatic, **CASES[case])]
    assert {call.hook for call in calls if call.owner == "callback"} == set(CALLBACK_HOOKS)
    assert {call.hook for call in calls if call.owner == "module"} == {*MODULE_HOOKS, "forward"}


def test_optimization_is_manual_only_from_forward_to_the_optimizers_step():
    calls = calls_of(fulmen.Module)
    assert {call.hook for call in calls if not call.is_automatic} <= {*AROUND_BACKWARD, "on_before_optimizer_step"}
    assert not any(call.is_automatic for call in calls if call.hook == "forward" and call.sees["stage"][1] == "train")
