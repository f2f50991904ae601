"""What a plain module gains in one process: exact splits, resumes, checks, callbacks and a run's folder."""

import collections
import copy
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

import fulmen
from fulmen import callbacks
from tests.helpers import ROOT, assert_same, classifier, trainer
from tests.plain.fits import assert_resumes_exactly, fit, stock_fit
from tests.plain.modules import Adversarial, Classifier, Data, dataset, loaders
from tests.run.stops import FLAGS


class Masked(Classifier):
    def training_step(self, batch, batch_idx):
        kept = batch[1] > 0
        loss = F.cross_entropy(self(batch[0]), batch[1].masked_fill(~kept, -100))
        return {"loss": loss, "num_items": kept.sum()}


class Contrastive(Classifier):
    @staticmethod
    def loss(a, b):
        return F.cross_entropy(a @ b.T, torch.arange(len(a)))

    def training_step(self, batch, batch_idx):
        views = self(batch[0]), self(batch[0].flip(1))
        return {"loss": fulmen.GlobalLoss(self.loss, *views) if self.is_global else self.loss(*views)}


class WithLBFGS(Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.2, max_iter=3)


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("kind", [Classifier, Masked, Contrastive, WithLBFGS])
@pytest.mark.parametrize(
    ("batch_size", "options"),
    [(5, {"accumulate_grad_batches": 2}), (10, {"micro_batch_size": 3}), (10, {"micro_batch_size": "auto"})],
)
def test_any_split_gives_the_update_of_one_large_batch(kind, batch_size, options):
    theirs, ours = kind(), kind()
    theirs.is_global, ours.is_global = False, True
    stock = stock_fit(theirs, *loaders(batch_size=10), max_epochs=2)
    result = fit(ours, *loaders(batch_size=batch_size), max_epochs=2, **options)
    assert_same(ours, theirs, rtol=1e-4, atol=1e-5)
    assert result.metrics["val_loss"] == pytest.approx(stock.callback_metrics["val_loss"].item(), rel=1e-4)


class Remembering(Classifier):
    """It keeps an epoch's outputs in a list, as Lightning's guides advise, and a count and a buffer of its own."""

    def __init__(self):
        super().__init__(is_noisy=True)
        self.losses, self._calls = [], 0

    def training_step(self, batch, batch_idx):
        self._calls += 1
        self.losses.append(loss := super().training_step(batch, batch_idx))
        return loss / self._calls

    def on_train_epoch_end(self):
        self.log("median", torch.stack(self.losses).median())
        self.losses.clear()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", [Remembering, Adversarial])
def test_a_run_resumes_to_the_bit(kind):
    def train(**options):
        module = kind()
        return module, fit(module, loaders(shuffle=True)[0], max_epochs=2, **options)

    assert_resumes_exactly(train, every=2)


def test_validating_changes_no_bit():
    watched, unwatched = Classifier(is_noisy=True), Classifier(is_noisy=True)
    fit(watched, *loaders(shuffle=True), max_epochs=2, val_check_interval=2, callbacks=[callbacks.GradientNorm()])
    fit(unwatched, loaders(shuffle=True)[0], max_epochs=2, run_dir="other")
    assert_same(watched, unwatched, exactly=True)


class SometimesNaN(Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (torch.nan if batch_idx == 2 else 1)


def test_an_update_that_is_not_finite_is_skipped_or_raised():
    skipping, expected = SometimesNaN(), Classifier()
    fit(skipping, loaders()[0], max_epochs=1)
    stock_fit(expected, DataLoader([one for i, one in enumerate(loaders()[0]) if i != 2], None), max_epochs=1)
    assert_same(skipping, expected)
    with pytest.raises(FloatingPointError, match="step 2"):
        fit(SometimesNaN(), loaders()[0], max_epochs=1, on_nonfinite="raise", run_dir="other")


# The module stays its owner's


class WithFeatures(Classifier):
    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "code": self.body(batch[0]), "label": batch[1]}

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        return {"code": self.body(batch[0]), "label": batch[1]}


def watchers():
    return [
        callbacks.OnlineProbe("probe", "code", "label", nn.Linear(6, 3)),
        callbacks.OnlineKNN("knn", "code", "label", queue_length=16, k=3),
        callbacks.RankMe("rank", "code"),
        callbacks.EMA("body", decay=0.5, name="spare"),
        callbacks.Throughput(),
    ]


@pytest.mark.parametrize("is_failing", [False, True])
def test_the_module_is_left_as_it_was(is_failing):
    module, fresh = WithFeatures(), WithFeatures()
    failing = [lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: 1 / 0)] if is_failing else []
    try:
        fit(module, *loaders(), max_epochs=1, callbacks=[*watchers(), *failing])
    except ZeroDivisionError:
        assert is_failing
    assert type(module) is WithFeatures
    assert vars(module).keys() == vars(fresh).keys()
    assert [name for name, _ in module.named_modules()] == [name for name, _ in fresh.named_modules()]
    assert b"fulmen" not in pickle.dumps(module)

    fresh.load_state_dict(module.state_dict())
    for one in (module, fresh):
        stock_fit(one, *loaders(), max_epochs=1)
    assert_same(module, fresh, exactly=True)


def test_a_copy_made_during_the_run_is_an_ordinary_module():
    copies = []
    copying = lightning.pytorch.callbacks.LambdaCallback(
        on_train_start=lambda _, one: copies.append(copy.deepcopy(one))
    )
    fit(Classifier(), *loaders(), max_epochs=1, callbacks=[copying])
    assert vars(copies[0]).keys() == vars(Classifier()).keys()


def test_fulmens_callbacks_watch_it_and_resume():
    def train(**options):
        module = WithFeatures(is_noisy=True)
        return module, fit(module, *loaders(shuffle=True), max_epochs=2, callbacks=watchers()[:-1], **options)

    assert_resumes_exactly(train)
    watched, result = train(run_dir="whole")
    fit(unwatched := WithFeatures(is_noisy=True), *loaders(shuffle=True), max_epochs=2)
    assert_same(watched, unwatched, exactly=True)
    assert {"val_probe_acc", "val_knn_acc", "val_rank"} < result.metrics.keys()


def test_an_ema_of_it_is_the_result():
    module, history = Classifier(), []
    noting = lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, one, *__: history.append(one.head.bias.detach().clone())
    )
    fit(module, *loaders(), max_epochs=1, callbacks=[callbacks.EMA("head", decay=0.5), noting])
    average = history[0]
    for bias in history[1:]:
        average = (average + bias) / 2
    assert_same(module.head.bias.detach(), average)


# Checkpoints


class WithObjects(Classifier):
    def __init__(self, activation, folder=Path("data")):
        super().__init__()
        self.save_hyperparameters()


LOADING = """
import sys, torch
sys.modules["fulmen"] = None
import lightning

class Model(lightning.LightningModule):
    def __init__(self, activation, folder, **others):
        super().__init__()
        self.activation, self.folder = activation, folder
        self.body, self.head = torch.nn.Sequential(torch.nn.Linear(4, 6)), torch.nn.Linear(6, 3)

model = Model.load_from_checkpoint(sys.argv[1], weights_only=False)
print(model.activation, model.folder, model.head.bias.tolist())
"""


def test_its_own_load_from_checkpoint_needs_no_fulmen():
    def train(epochs):
        module, probe = WithObjects(nn.LeakyReLU(0.3)), callbacks.EMA("head", name="spare")
        return module, fit(module, *loaders(), max_epochs=epochs, callbacks=[probe])

    train(1)
    module, result = train(2)  # It resumes from a checkpoint with objects in it.
    done = subprocess.run([sys.executable, "-c", LOADING, result.last_path], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.strip() == f"LeakyReLU(negative_slope=0.3) data {module.head.bias.tolist()}", done.stderr


@pytest.mark.parametrize("step", [6, 8])
def test_a_run_that_lightning_began_moves_over(step, said):
    saver = lightning.pytorch.callbacks.ModelCheckpoint("theirs", "{step}", every_n_train_steps=2, save_top_k=-1)
    theirs, ours = Classifier(), Classifier()
    stock_fit(theirs, *loaders(), max_epochs=3, callbacks=[saver])
    result = fit(ours, *loaders(), max_epochs=3, branch_from=f"theirs/step={step}.ckpt")
    assert result.trainer.global_step == 18
    assert_same(ours, theirs)
    assert said["WARNING"] == []


def test_one_from_the_middle_of_a_shuffled_epoch_moves_over_and_says_what_it_lacks(said):
    def shuffled():
        return torch.utils.data.DataLoader(loaders()[0].dataset, loaders()[0].batch_size, shuffle=True)

    saver = lightning.pytorch.callbacks.ModelCheckpoint("theirs", "{step}", every_n_train_steps=2, save_top_k=-1)
    stock_fit(Classifier(), shuffled(), loaders()[1], max_epochs=1, callbacks=[saver])
    result = fit(Classifier(), shuffled(), loaders()[1], max_epochs=2, branch_from="theirs/step=2.ckpt")
    assert result.trainer.global_step == 12
    assert ["does not have that epoch's order" in text for text in said["WARNING"]] == [True]


def test_a_finished_run_gives_its_best_weights_again():
    first, second = Classifier(), Classifier()
    results = [fit(module, Data(), max_epochs=3, monitor="val_loss") for module in (first, second)]
    assert results[0].metrics == results[1].metrics
    assert_same(second, first, exactly=True)
    assert_same(Classifier.load_from_checkpoint(results[0].best_path), first, exactly=True)
    assert results[1].trainer.validate(second, Data())[0]["val_loss"] == pytest.approx(results[0].metrics["val_loss"])


class ShrinksAtTheEnd(Classifier):
    def on_train_end(self):
        self.head.weight.data /= 2


def test_the_weights_that_on_train_end_sets_are_the_final_ones():
    stock_fit(expected := ShrinksAtTheEnd(), *loaders(), max_epochs=2)
    fulmen.create_trainer("run", seed=1, max_epochs=1, **FLAGS).fit(ShrinksAtTheEnd(), *loaders())
    for has_lost_export in (False, False, True):  # The run is made longer, then called again twice.
        if has_lost_export:
            Path("run/model.safetensors").unlink()
        fit(module := ShrinksAtTheEnd(), *loaders(), max_epochs=2)
        assert_same(module, expected)
        assert_same(fulmen.Run("run").load_into(Classifier()), expected)


# The tools


def test_check_passes_a_sound_module_and_one_whose_labels_it_counts():
    class Uncounted(Masked):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx)["loss"]

    data = fulmen.DataModule(dataset(48), dataset(8), batch_size=8)
    assert fulmen.check(Classifier(), data, **FLAGS).ok
    assert fulmen.check(Adversarial(), loaders()[0], **FLAGS).ok
    assert fulmen.check(Uncounted(), data, **FLAGS).ok


def test_find_batch_size_runs_its_step_and_changes_nothing():
    class Hungry(Remembering):
        def training_step(self, batch, batch_idx):
            if len(batch[0]) > 20:
                raise torch.OutOfMemoryError
            return super().training_step(batch, batch_idx)

    module = Hungry()
    assert 16 <= fulmen.find_batch_size(module, dataset(5000)) <= 20
    assert_same(module, Hungry(), exactly=True)
    assert (module.losses, module._calls) == ([], 0)


# Refusals


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("micro_batch_size", loaders()[0], {"micro_batch_size": 2}),
        ("global_batch_size", fulmen.DataModule(dataset(24), batch_size=4, global_batch_size=8), {}),
        ("SkipSpikes", loaders()[0], {"callbacks": [callbacks.SkipSpikes()]}),
        ("on_nonfinite", loaders()[0], {"on_nonfinite": "skip"}),
    ],
)
def test_what_needs_fulmen_to_step_is_refused_under_manual_optimization(name, data, options):
    with pytest.raises(ValueError, match=f"{name}.*automatic_optimization"):
        fit(Adversarial(), data, max_epochs=1, **options)
    assert not [path for path in Path("run").rglob("*") if path.is_file()]


def test_a_class_of_the_other_package_is_told_which_import_to_change():
    import pytorch_lightning

    with pytest.raises(ValueError, match=r"import lightning\.pytorch as pl"):
        fit(pytorch_lightning.LightningModule(), loaders()[0])
    with pytest.raises(TypeError):
        trainer().fit(pytorch_lightning.LightningModule(), loaders()[0])


def test_an_option_that_the_module_has_too_must_agree():
    with pytest.raises(ValueError, match="micro_batch_size"):
        fit(classifier(micro_batch_size=2), loaders()[0], max_epochs=1, micro_batch_size=3)
    with pytest.raises(ValueError, match="on_nonfinite"):
        fit(classifier(on_nonfinite="skip"), loaders()[0], max_epochs=1, on_nonfinite="raise")
    assert fit(classifier(micro_batch_size=2), loaders()[0], max_epochs=1, micro_batch_size=2, on_nonfinite="raise")


# Ordinary Lightning code that keeps state in other places


class Gathering(Classifier):
    """It gathers a validation's results in the three usual ways."""

    def __init__(self):
        super().__init__()
        self.outputs, self.total, self.logged = [], SumMetric(), SumMetric()

    def validation_step(self, batch, batch_idx):
        self.outputs.append(len(batch[0]))
        self.total.update(len(batch[0]))
        self.logged.update(len(batch[0]))
        self.log("logged", self.logged)

    def on_validation_epoch_end(self):
        self.log_dict({"listed": float(sum(self.outputs)), "total": self.total.compute()})
        self.outputs.clear()
        self.total.reset()


def test_a_validation_that_a_signal_cuts_short_counts_nothing_twice():
    def send(running, *_):
        if not running.sanity_checking:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit):
        fit(Gathering(), *loaders(), max_epochs=2, callbacks=LambdaCallback(on_validation_batch_start=send))
    fit(Gathering(), *loaders(), max_epochs=2)
    history = fulmen.Run("run").history
    assert [history[name] for name in ("listed", "total", "logged")] == 3 * [[(5, 7), (11, 7)]]


Transition = collections.namedtuple("Transition", "state reward")


class Restless(Classifier):
    """It sets weights in its start hooks, anneals a hparam, and keeps a replay buffer."""

    def on_fit_start(self):
        self.memory = collections.deque(maxlen=3)
        nn.init.zeros_(self.head.bias)

    def on_train_start(self):
        nn.init.ones_(self.body[0].bias)

    def training_step(self, batch, batch_idx):
        self.hparams.beta = 0.9 * self.hparams.get("beta", 1)
        self.memory.append(Transition(batch[0], batch_idx))
        return self.hparams.beta * super().training_step(batch, batch_idx) + self(self.memory[0].state).square().mean()


class Switching(Classifier):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.optimizers = [torch.optim.SGD(self.parameters(), lr=0.3)]


class WithoutOptimizer(Classifier):
    def configure_optimizers(self):
        return None


class Lazy(Classifier):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(3)
        self.head.reset_parameters = lambda: [nn.init.constant_(one, 0.1) for one in self.head.parameters()]


@pytest.mark.quick_cases(1)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [Restless, Switching, WithoutOptimizer, Lazy])
def test_it_trains_as_under_lightning_and_resumes(kind):
    def train(**options):
        module = kind()
        return module, fit(module, *loaders(), max_epochs=2, **options)

    assert_resumes_exactly(train, every=4)
    stock_fit(expected := kind(), *loaders(), max_epochs=2)
    assert_same(train(run_dir="whole")[0], expected)


def test_a_finished_run_builds_its_late_layers():
    class Late(Classifier):
        def __init__(self):
            super().__init__()
            self.head = None

        def setup(self, stage):
            self.head = self.head or nn.Linear(6, 3)

    first, second = Late(), Late()
    for module in (first, second):
        fit(module, *loaders(), max_epochs=1)
    assert_same(second, first, exactly=True)


def test_a_checkpoint_of_lightnings_with_objects_in_its_hparams_moves_over():
    theirs, ours = WithObjects(nn.CrossEntropyLoss()), WithObjects(nn.CrossEntropyLoss())
    saver = lightning.pytorch.callbacks.ModelCheckpoint("theirs", "{epoch}", save_top_k=-1)
    stock_fit(theirs, *loaders(), max_epochs=2, callbacks=[saver])
    fit(ours, *loaders(), max_epochs=2, branch_from="theirs/epoch=0.ckpt")
    assert_same(ours, theirs)
