"""What a hook or forward has changed in the module, the data or the layers' modes holds after a resume."""

import copy
import itertools
import math
import random
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import BatchSizeFinder, LambdaCallback
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

import fulmen
from tests.helpers import Rates, assert_same, batches, classifier, classify, mlp, sgd, trainer
from tests.run.stops import FLAGS, ending_of
from tests.run.sweeps import fit_with_crashes

((X, Y),) = batches([20])


def mine_hard_samples(module, rows):
    with torch.no_grad():
        rows.indices = 2 * F.cross_entropy(module.net[2](X), Y, reduction="none").topk(10).indices.tolist()


def once(action, step):
    return lambda module, rows: action(module, rows) if module.global_step == step else None


CHANGES = {
    "mining": ("on_train_epoch_start", mine_hard_samples),
    "mining at the end": ("on_train_epoch_end", mine_hard_samples),
    "a shuffle in place": ("on_train_epoch_start", lambda module, rows: random.shuffle(rows.indices)),
    "indices set once": ("on_train_epoch_start", once(lambda module, rows: rows.indices.reverse(), 0)),
    "growing data": ("on_train_epoch_start", lambda m, rows: setattr(rows, "indices", range(12 + 4 * m.current_epoch))),
    "a new teacher": ("on_train_epoch_start", lambda m, _: setattr(m, "teacher", copy.deepcopy(m.net[2]))),
    "a new weight": ("on_train_epoch_start", lambda m, _: setattr(m, "weight", m.net[0].weight.sum().item())),
    "dropout turned off": ("on_train_epoch_start", once(lambda module, _: setattr(module.net[1], "p", 0.0), 0)),
    "eval mode at a batch": ("on_train_batch_start", once(lambda module, _: module.net[0].eval(), 2)),
    "frozen at a validation": ("on_validation_end", once(lambda module, _: module.net[0].requires_grad_(False), 5)),
    "a reset at the start": ("on_train_start", lambda module, _: setattr(module, "_calls", 0)),
}


def forward(self, batch, stage):
    if stage == "fit":
        self._calls = getattr(self, "_calls", 0) + 1
    with torch.no_grad():
        scale = getattr(self, "weight", 1) + self.teacher(batch[0]).mean() + getattr(self, "_calls", 0) / 100
    return {"loss": scale * classify(self, batch, stage)["loss"]}


def assert_resumes_exactly(build, steps=(7, 10, 11), **options):
    def ending(run_dir, *steps):
        arguments, result = fit_with_crashes(run_dir, build, *steps, **{"max_epochs": 3, **options})
        return ending_of(arguments["given"], result.trainer)

    assert_same(ending("stopped", *steps), ending("whole"), exactly=True)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("change", CHANGES)
def test_a_hooks_change_holds(change, said):
    def build():
        rows, (hook, action) = Subset(TensorDataset(X, Y), list(range(20))), CHANGES[change]
        net = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3), mlp())
        module = fulmen.Module(forward=forward, net=net, teacher=mlp(1).requires_grad_(False), optim="SGD")
        callback = LambdaCallback(**{hook: lambda _, module, *__: action(module, rows)})
        return {
            "given": module,
            "on": fulmen.DataModule(rows, TensorDataset(X, Y), batch_size=4),
            "callbacks": [callback],
        }

    assert_resumes_exactly(build)
    assert not [message for message in said["WARNING"] if "The run had" in message]


class Remembering(nn.Module):
    """A layer with state of each kind that no state dict has."""

    def __init__(self):
        super().__init__()
        self.steps, self.baseline, self.recent, self.counts = 0, None, deque(maxlen=3), defaultdict(list)
        self.generators = torch.Generator().manual_seed(1), np.random.default_rng(2), random.Random(3)
        self.total = np.zeros(4)

    def forward(self, x):
        if not self.training:
            return x
        self.steps += 1
        self.baseline = x.mean(0) if self.baseline is None else self.baseline.lerp(x.mean(0), 0.1)
        self.recent.append(x.std())
        self.counts[len(x)].append(np.float32(self.steps))
        self.total += x.sum(0).numpy()
        drawn = torch.rand(1, generator=self.generators[0]) + self.generators[1].random() + self.generators[2].random()
        return x - self.baseline + (sum(self.recent) + drawn + float(sum(self.counts[4]) + self.total[0])) / 100


def test_a_layers_attributes_are_state():
    def build():
        module = classifier(net=nn.Sequential(Remembering(), mlp()))
        return {"given": module, "on": fulmen.DataModule(TensorDataset(X, Y), batch_size=4)}

    assert_resumes_exactly(build)


@pytest.mark.parametrize("reloads", [0, 1])
def test_a_dataset_that_the_module_replaces_holds(reloads):
    class Regenerating(fulmen.Module):
        def train_dataloader(self):
            return DataLoader(self.rows, 4)

        def on_train_epoch_end(self):
            made = TensorDataset(self.net(X).detach().repeat(1, 2)[:8, :4], Y[:8])
            self.rows = made + Subset(self.given, torch.randperm(20)[:12].tolist())

    def fit(run_dir, steps):
        given = TensorDataset(X, Y)
        module = Regenerating(forward=classify, net=mlp(), optim=sgd())
        module.given = module.rows = given
        fulmen.fit(module, run_dir=run_dir, seed=0, max_steps=steps, reload_dataloaders_every_n_epochs=reloads, **FLAGS)
        return module

    fit("stopped", 10)
    assert_same(fit("stopped", 15), fit("whole", 15), exactly=True)


def test_a_samplers_weights_hold():
    def build():
        sampler = WeightedRandomSampler(torch.ones(20), 20)
        callback = LambdaCallback(on_train_epoch_end=lambda *_: sampler.weights.mul_(torch.rand(20)))
        return {
            "given": classifier(),
            "on": DataLoader(TensorDataset(X, Y), 4, sampler=sampler),
            "callbacks": [callback],
        }

    assert_resumes_exactly(build)


class WithOwnGenerator:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        for rows in self.generator.permutation(20).reshape(5, 4):
            yield X[rows] + self.generator.random(), Y[rows]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("make", [WithOwnGenerator, lambda: itertools.cycle(DataLoader(TensorDataset(X, Y), 3, True))])
def test_an_iterable_that_goes_on_from_epoch_to_epoch_resumes(make):
    assert_resumes_exactly(lambda: {"given": classifier(), "on": make()}, limit_train_batches=5)


def test_a_number_from_on_train_start_follows_a_longer_run():
    class Planning(fulmen.Module):
        def on_train_start(self):
            self.epochs = self.trainer.max_epochs

    for epochs in (1, 2):
        module = Planning(forward=classify, net=mlp())
        fulmen.fit(module, DataLoader(TensorDataset(X, Y), 4), run_dir="run", max_epochs=epochs, accelerator="cpu")
    assert module.epochs == 2


def test_an_inferred_schedule_ends_with_a_run_whose_data_grows():
    rows, rates = Subset(TensorDataset(X, Y), range(20)), Rates()
    growing = LambdaCallback(
        on_train_epoch_start=lambda t, _: setattr(rows, "indices", range(4 * (t.current_epoch + 1)))
    )
    module = classifier(optim={"optimizer": {"type": "SGD", "lr": 1.0}, "scheduler": "LinearLR"})
    trainer(max_epochs=3, callbacks=[growing, rates]).fit(module, fulmen.DataModule(rows, batch_size=2))
    # Each epoch expects the later ones to be as long as itself: the run then has 6, 10 and 12 steps.
    totals = 2 * [6] + 4 * [10] + 6 * [12]
    assert rates.seen[0] == pytest.approx([1 - step / total for step, total in enumerate(totals)])


def test_another_callback_of_the_same_class_changes_no_draw():
    def add_noise(_, module, optimizer):
        module.net[0].weight.grad += torch.randn(6, 4)

    modules = classifier(optim=sgd()), classifier(optim=sgd())
    for module, idle in zip(modules, ([], [LambdaCallback(on_before_optimizer_step=lambda *_: None)]), strict=True):
        torch.manual_seed(1)
        callbacks = [*idle, LambdaCallback(on_before_optimizer_step=add_noise)]
        trainer(max_epochs=1, callbacks=callbacks).fit(module, DataLoader(TensorDataset(X, Y), 4))
    assert_same(*modules, exactly=True)


def test_a_batch_size_that_is_found_at_an_epochs_start_serves_that_epoch():
    class Finder(BatchSizeFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            self.scale_batch_size(trainer, module)

    class Data(LightningDataModule):
        batch_size = 10

        def train_dataloader(self):
            return DataLoader(TensorDataset(X, Y), self.batch_size)

    sizes, data = [], Data()
    noting = LambdaCallback(on_train_batch_start=lambda _, __, batch, index: sizes.append(len(batch[0])))
    trainer(max_epochs=1, callbacks=[Finder(max_trials=2), noting]).fit(classifier(optim=sgd()), data)
    assert data.batch_size != 10
    assert sizes == [data.batch_size] * (20 // data.batch_size)


def double_accumulation(trainer, *_):
    trainer.accumulate_grad_batches *= 2


def clip_from_step_2(trainer, *_):
    if trainer.global_step == 2:
        trainer.gradient_clip_val = 0.01


def accumulate_from_epoch_1(trainer, *_):
    if trainer.current_epoch == 0:
        trainer.accumulate_grad_batches = 2


@pytest.mark.parametrize(
    "hook, change",
    [
        ("on_train_start", double_accumulation),
        ("on_train_epoch_start", double_accumulation),
        ("on_train_epoch_end", accumulate_from_epoch_1),
        ("on_train_batch_end", clip_from_step_2),
    ],
)
def test_what_a_hook_sets_on_the_trainer_holds(hook, change):
    def build():
        data = fulmen.DataModule(TensorDataset(X, Y), batch_size=1)
        return {"given": classifier(optim="SGD"), "on": data, "callbacks": [LambdaCallback(**{hook: change})]}

    assert_resumes_exactly(build, steps=(3, 12, 23), max_epochs=-1, max_steps=26)


def test_a_trainer_setting_that_the_user_changes_for_a_resume_holds():
    data = DataLoader(TensorDataset(X, Y), batch_size=20)
    (first := trainer(max_epochs=1, gradient_clip_val=1.0)).fit(classifier(optim="SGD"), data)
    first.save_checkpoint("one.ckpt")
    (second := trainer(max_epochs=2, gradient_clip_val=0.5)).fit(classifier(optim="SGD"), data, ckpt_path="one.ckpt")
    assert (second.global_step, second.gradient_clip_val) == (2, 0.5)


def accumulate_from_step(step):
    def change(trainer, *_):
        if trainer.global_step == step:
            trainer.accumulate_grad_batches = 2

    return LambdaCallback(on_train_batch_end=change)


@pytest.mark.parametrize("step, total", [(20, 40), (26, 43)])
def test_an_inferred_schedule_ends_with_the_run_after_a_hook_has_changed_the_accumulation(step, total):
    rates, data = Rates(), fulmen.DataModule(TensorDataset(X, Y), batch_size=1)
    running = trainer(max_epochs=3, callbacks=[rates, accumulate_from_step(step)])
    running.fit(classifier(optim={"type": "SGD", "lr": 0.1}), data)
    cosine = [0.05 * (1 + math.cos(math.pi * at / (60 if at < step else total))) for at in range(total)]
    assert rates.seen[0] == pytest.approx(cosine)


def test_such_a_schedule_resumes_before_at_and_after_the_change():
    def build():
        data = fulmen.DataModule(TensorDataset(X, Y), batch_size=1)
        return {"given": classifier(optim="SGD"), "on": data, "callbacks": [accumulate_from_step(26)]}

    assert_resumes_exactly(build, steps=(25, 26, 27, 35))


def test_such_a_schedule_keeps_its_length_at_a_resume_after_an_epoch_was_cut_short():
    def build():
        module, data = classifier(optim="SGD"), fulmen.DataModule(TensorDataset(X, Y), batch_size=1)
        module.on_train_batch_start = lambda _, index: -1 if (module.current_epoch, index) == (1, 10) else None
        return {"given": module, "on": data, "callbacks": [accumulate_from_step(6)]}

    assert_resumes_exactly(build, steps=(21,))


@pytest.mark.parametrize("algorithm", ["value", GradClipAlgorithmType.VALUE])
def test_a_hook_may_change_how_gradients_are_clipped(algorithm):
    def change(trainer, _):
        if trainer.current_epoch == 0:
            trainer.gradient_clip_algorithm = algorithm

    def build():
        data = fulmen.DataModule(TensorDataset(X, Y), batch_size=20)
        return {"given": classifier(optim=sgd()), "on": data, "callbacks": [LambdaCallback(on_train_epoch_end=change)]}

    net = copy.deepcopy(build()["given"].net)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_, nn.utils.clip_grad_value_):
        optimizer.zero_grad()
        F.cross_entropy(net(X), Y).backward()
        clip(net.parameters(), 0.01)
        optimizer.step()
    arguments, _ = fit_with_crashes("run", build, 2, max_epochs=3, gradient_clip_val=0.01)
    assert_same(arguments["given"].net.state_dict(), net.state_dict())


def test_a_save_inside_a_window_has_the_trainers_settings_of_its_start():
    def halve_and_save(trainer, *_):
        trainer.gradient_clip_val /= 2
        if trainer.fit_loop.total_batch_idx == 2:
            trainer.save_checkpoint("inside.ckpt")

    for path in (None, "inside.ckpt"):
        halving = LambdaCallback(on_train_batch_end=halve_and_save)
        running = trainer(max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=1.0, callbacks=[halving])
        running.fit(classifier(optim=sgd()), fulmen.DataModule(TensorDataset(X, Y), batch_size=5), ckpt_path=path)
        assert running.gradient_clip_val == 1 / 16
