"""Lightning's callbacks, tuner and CLI treat a plain module under fulmen as they do under Lightning's Trainer."""

import functools
from pathlib import Path

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner

import fulmen
from tests.helpers import QUIET, Rows, assert_same, fp16, trainer
from tests.plain.fits import assert_resumes_exactly, fit, stock_fit
from tests.plain.modules import Classifier, Data, loaders
from tests.run.stops import FLAGS, ending_of


class WithBackbone(Classifier):
    @property
    def backbone(self):
        return self.body


TOOLS = {
    "EarlyStopping": lambda: [callbacks.EarlyStopping("val_loss", min_delta=0.5, patience=1)],
    "EarlyStopping on training": lambda: [callbacks.EarlyStopping("train_loss", min_delta=0.5, patience=1)],
    "LearningRateMonitor": lambda: [callbacks.LearningRateMonitor(log_momentum=True)],
    "StochasticWeightAveraging": lambda: [callbacks.StochasticWeightAveraging(0.05, 2, 2, device=None)],
    "EMAWeightAveraging": lambda: [callbacks.EMAWeightAveraging(decay=0.8)],
    "BackboneFinetuning": lambda: [callbacks.BackboneFinetuning(2)],
    "GradientAccumulationScheduler": lambda: [callbacks.GradientAccumulationScheduler({0: 3, 2: 2})],
    "ModelPruning": lambda: [
        callbacks.ModelPruning("l1_unstructured", amount=0.1, use_lottery_ticket_hypothesis=False)
    ],
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("tool", TOOLS)
def test_a_callback_gives_what_it_gives_under_lightnings_trainer(tool):
    theirs, their_log, ours, our_log = WithBackbone(), Rows(), WithBackbone(), Rows()
    flags = {"max_epochs": 4, "log_every_n_steps": 2}
    stock = stock_fit(theirs, *loaders(), callbacks=TOOLS[tool](), logger=their_log, **flags)
    result = fit(ours, *loaders(), callbacks=TOOLS[tool](), logger=our_log, **flags)
    assert_same(ending_of(ours, result.trainer), ending_of(theirs, stock))
    torch.testing.assert_close(our_log.rows, their_log.rows, rtol=1e-4, atol=1e-5)
    assert_same(fulmen.Run("run").load_into(WithBackbone()), theirs)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("tool", TOOLS)
def test_a_run_with_a_callback_resumes_to_the_bit(tool):
    def train(**options):
        module = WithBackbone(is_noisy=True)
        return module, fit(module, *loaders(shuffle=True), callbacks=TOOLS[tool](), max_epochs=4, **options)

    assert_resumes_exactly(train, every=5)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "settings",
    [{"monitor": "val_loss", "save_top_k": 2, "save_last": True}, {"every_n_train_steps": 4, "save_top_k": -1}],
)
def test_model_checkpoint_writes_the_same_files(settings):
    stock_fit(Classifier(), *loaders(), max_epochs=3, callbacks=[callbacks.ModelCheckpoint("theirs", **settings)])
    fit(Classifier(), *loaders(), max_epochs=3, callbacks=[callbacks.ModelCheckpoint("ours", **settings)])
    names = sorted(path.name for path in Path("theirs").iterdir())
    assert len(names) > 2
    assert sorted(path.name for path in Path("ours").iterdir()) == names
    for name in names:
        assert_same(*(Classifier.load_from_checkpoint(f"{folder}/{name}") for folder in ("ours", "theirs")))


def test_the_tuner_finds_the_same_rate_and_batch_size():
    found = []
    for tuned in (trainer(max_epochs=2), fulmen.create_trainer("run", max_epochs=2, **FLAGS)):
        module, data = Classifier(), Data()
        size = Tuner(tuned).scale_batch_size(module, datamodule=data, max_trials=2)
        finder = Tuner(tuned).lr_find(module, datamodule=data, num_training=20, min_lr=1e-3)
        tuned.fit(module, data)
        found.append([size, module.hparams.lr, finder.results["loss"], ending_of(module, tuned)])
    assert_same(*found)


def test_lightning_cli_builds_the_module_its_optimizer_and_the_flags():
    arguments = ["--model.lr=0.3", "--trainer.max_epochs=2", "--optimizer=Adam", "--seed_everything=1"]
    theirs = LightningCLI(Classifier, Data, args=["fit", *arguments], trainer_defaults=QUIET, save_config_callback=None)
    for _ in range(2):  # The second call finds the run finished.
        cli = LightningCLI(Classifier, Data, args=arguments, trainer_defaults=FLAGS, run=False)
        flags = {name: value for name, value in vars(cli.config_init.trainer).items() if value is not None}
        result = fulmen.fit(cli.model, cli.datamodule, run_dir="run", **flags)
        assert_same(cli.model, theirs.model)
    assert_same(Classifier.load_from_checkpoint(result.last_path), theirs.model)


def test_test_and_predict_give_what_lightning_gives():
    module = Classifier()
    ours, stock = fit(module, Data(), max_epochs=1).trainer, trainer()
    for stage in ("validate", "test", "predict"):
        found, expected = (getattr(one, stage)(module, datamodule=Data()) for one in (ours, stock))
        assert_same(found, expected)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "64-true", "bf16-true"])
def test_every_precision_trains_as_under_lightnings_trainer(precision):
    def flags():  # With this scale, the first updates overflow.
        return {"plugins": fp16(init_scale=2.0**19)} if precision == "16-mixed" else {"precision": precision}

    theirs, ours = Classifier(), Classifier()
    stock_fit(theirs, *loaders(), max_epochs=2, gradient_clip_val=0.5, **flags())
    fit(ours, *loaders(), max_epochs=2, gradient_clip_val=0.5, **flags())
    assert_same(ours, theirs, **({"rtol": 0, "atol": 0.01} if precision == "bf16-true" else {}))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("part", ["module", "network"])
def test_a_compiled_module_trains_and_its_checkpoints_load_uncompiled(part):
    theirs, ours, compile_it = Classifier(), Classifier(), functools.partial(torch.compile, backend="aot_eager")
    if part == "network":
        ours.body = compile_it(ours.body)
    stock_fit(theirs, *loaders(), max_epochs=2)
    result = fit(compile_it(ours) if part == "module" else ours, *loaders(), max_epochs=2)
    assert_same(Classifier.load_from_checkpoint(result.last_path), theirs)
