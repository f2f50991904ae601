import math

import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torchmetrics.classification import MulticlassAccuracy

from tests.helpers import Rates, Stream, batches, classifier, classify, loader, sgd, trainer

PLATEAU = {"type": "ReduceLROnPlateau", "patience": 0, "factor": 0.5}


def flat(self, batch, stage):
    """Its loss never improves."""
    if stage == "validate":
        self.log("own", 1.0)
    return {"loss": classify(self, batch, stage)["loss"] * 0 + 1}


def rates_of(entry, count=4, val=True, data=None, **flags):
    rates = Rates()
    run = trainer(callbacks=[rates], num_sanity_val_steps=2, **flags)
    module = classifier(forward=flat, optim=sgd(1.0, **entry))
    run.fit(module, data or loader(batches([2] * count)), loader(batches([2])) if val else None)
    return rates.seen[0]


@pytest.mark.parametrize("monitor", ["val_loss", "own"])
def test_plateau_with_four_validations_an_epoch(monitor):
    found = rates_of({"scheduler": PLATEAU, "monitor": monitor}, max_epochs=2, val_check_interval=0.25)
    assert found == [1] + [0.5**k for k in range(7)]


def test_plateau_with_one_validation_every_second_epoch():
    assert rates_of({"scheduler": PLATEAU}, 1, max_epochs=7, check_val_every_n_epoch=2) == [1] * 4 + [0.5] * 2 + [0.25]


@pytest.mark.parametrize("flags", [{"val": False}, {"val_check_interval": 1}])
def test_plateau_on_a_training_value_steps_once_an_epoch(flags):
    assert rates_of({"scheduler": PLATEAU | {"monitor": "train_loss"}}, 2, max_epochs=3, **flags) == [1] * 4 + [0.5] * 2


def test_warmup_into_plateau():
    found = rates_of({"scheduler": PLATEAU | {"warmup": 4}}, 1, max_epochs=7)
    assert found == [0.25, 0.5, 0.75, 1, 1, 0.5, 0.25]


def test_plateau_maximises_an_accuracy():
    metrics = {"validate": {"acc": MulticlassAccuracy(3)}}
    module, run = classifier(optim=sgd(scheduler=PLATEAU, monitor="val_acc"), metrics=metrics), trainer(max_epochs=1)
    run.fit(module, loader(batches([4])), loader(batches([4])))
    assert run.lr_scheduler_configs[0].scheduler.mode == "max"


@pytest.mark.parametrize(("monitor", "val"), [("val_los", True), ("loss", True), ("val_loss", False)])
def test_a_monitor_that_nobody_logs_is_an_error(monitor, val):
    with pytest.raises(ValueError, match=f"watches '{monitor}', which nobody logs.* Logged: .*train_loss"):
        rates_of({"scheduler": PLATEAU, "monitor": monitor}, val=val, max_epochs=1)


def test_a_monitor_without_a_plateau_is_refused():
    with pytest.raises(ValueError, match="only ReduceLROnPlateau reads 'monitor'"):
        rates_of({"scheduler": "StepLR", "monitor": "val_loss"}, max_epochs=1)


def test_one_cycle_never_overruns():
    found = rates_of({"scheduler": {"type": "OneCycleLR", "total_steps": 5}}, max_epochs=3)
    assert found[4:] == pytest.approx([1 / 25 / 1e4] * 8)


def cosine(steps):
    return pytest.approx([(1 + math.cos(math.pi * k / steps)) / 2 for k in range(steps)])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"max_epochs": 2}, [1] * 10),
        ({"max_steps": 7}, cosine(7)),
        ({"max_epochs": 2, "limit_train_batches": 3}, cosine(6)),
    ],
)
def test_the_default_schedule_of_an_unsized_stream(flags, expected):
    assert rates_of({"scheduler": {}}, data=Stream(batches([2] * 5)), **flags) == expected


def test_a_callable_may_ask_for_the_module():
    def build(optimizer, module):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, module.trainer.estimated_stepping_batches)

    assert rates_of({"scheduler": build}, max_epochs=3, accumulate_grad_batches=2) == cosine(6)


def test_a_second_fit_schedules_what_is_left():
    rates, module = Rates(), classifier(optim={"type": "SGD", "lr": 1.0})
    run = trainer(max_epochs=1, callbacks=[rates], accumulate_grad_batches=2)
    run.fit(module, loader(batches([2] * 4)))
    run.fit_loop.max_epochs = 3
    run.fit(module, loader(batches([2] * 4)))
    assert (rates.seen[0], run.global_step) == (cosine(4), 6)


@pytest.mark.parametrize(("limits", "length"), [({"max_epochs": 4}, 2 + 2 + 4 + 8), ({"max_steps": 7}, 7)])
def test_an_inferred_length_allows_for_an_accumulation_scheduler_also_after_a_resume(limits, length):
    def rates_from(path):
        rates, saver = Rates(), ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
        callbacks = [rates, saver, GradientAccumulationScheduler({0: 4, 2: 2, 3: 1})]
        run = trainer(callbacks=callbacks, enable_checkpointing=True, **limits)
        run.fit(classifier(optim=sgd(1.0, scheduler="CosineAnnealingLR")), loader(batches([2] * 8)), ckpt_path=path)
        return rates.seen[0]

    cosine = [(1 + math.cos(math.pi * step / length)) / 2 for step in range(length)]
    assert rates_from(None) == pytest.approx(cosine)
    assert rates_from("saved/step=5.ckpt") == pytest.approx(cosine[5:])
