"""Lightning's own callbacks and its command line, against a plain LightningModule or a plain loop."""

import sys

import lightning
import pytest
import torch
from lightning.pytorch import callbacks as theirs
from lightning.pytorch.cli import LightningCLI
from torch.optim.swa_utils import get_ema_avg_fn

import fulmen
from tests.helpers import (
    Plain,
    Rows,
    assert_same,
    batches,
    classifier,
    classify,
    loader,
    mlp,
    sgd,
    train_by_hand,
    trainer,
)
from tests.run.stops import FLAGS

DATA = batches([4] * 3)


class Finetuning(theirs.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer, lr=0.5)


CALLBACKS = {
    "DeviceStatsMonitor": theirs.DeviceStatsMonitor,
    "EarlyStopping": lambda: theirs.EarlyStopping("train_loss", min_delta=9, patience=1),
    "LambdaCallback": lambda: theirs.LambdaCallback(
        on_before_optimizer_step=lambda _, m, __: m.net[2].bias.grad.zero_()
    ),
    "LearningRateMonitor": lambda: theirs.LearningRateMonitor(log_momentum=True),
    "ModelPruning": lambda: theirs.ModelPruning("l1_unstructured", amount=0.2),
    "ModelSummary": lambda: theirs.ModelSummary(-1),
    "Timer": lambda: theirs.Timer({"days": 1}),
    "TQDMProgressBar": theirs.TQDMProgressBar,
    "WeightAveraging": lambda: theirs.WeightAveraging(avg_fn=get_ema_avg_fn(0.5)),
    "BaseFinetuning": Finetuning,
}


class Logging(Plain):
    def training_step(self, batch):
        self.log("train_loss", (state := super().training_step(batch))["loss"])
        return state

    def configure_optimizers(self):
        return torch.optim.SGD([parameter for parameter in self.parameters() if parameter.requires_grad], lr=0.1)


class OwnOptimizer(fulmen.Module):
    configure_optimizers = Logging.configure_optimizers


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_does_what_it_does_for_a_plain_module(name):
    ours, plain = OwnOptimizer(forward=classify, net=mlp()), Logging()
    for module in (ours, plain):
        flags = {"logger": Rows(), "enable_progress_bar": "Bar" in name, "accumulate_grad_batches": 3}
        trainer(max_epochs=3, callbacks=[CALLBACKS[name]()], **flags).fit(module, loader(DATA))
    assert_same(ours, plain)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["EarlyStopping", "LearningRateMonitor", "Timer", "WeightAveraging"])
def test_and_under_fit_with_a_resume(name):
    for epochs in (1, 3):
        fulmen.fit(
            module := classifier(optim=sgd()),
            loader(DATA),
            run_dir="run",
            max_epochs=epochs,
            callbacks=CALLBACKS[name](),
            **FLAGS,
        )
    trainer(max_epochs=3, logger=Rows(), callbacks=[CALLBACKS[name]()]).fit(plain := Logging(), loader(DATA))
    assert_same(module, plain)


class Classifier(fulmen.Module):
    def __init__(self, seed: int = 0):
        super().__init__(forward=classify, net=mlp(seed), hparams={"seed": seed})


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return loader(DATA)

    val_dataloader = train_dataloader


def test_the_command_line(monkeypatch):
    def cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        return LightningCLI(Classifier, Data, trainer_defaults=FLAGS, seed_everything_default=0)

    fitted = cli("fit", "--model.seed=3", "--optimizer=SGD", "--optimizer.lr=0.1", "--trainer.max_epochs=2")
    assert_same(fitted.model.net, expected := train_by_hand(mlp(3), DATA * 2))
    validated = cli("validate", f"--ckpt_path={fitted.trainer.checkpoint_callback.best_model_path}")
    assert_same(validated.model.net, expected)
    assert validated.model.hparams.seed == 3
