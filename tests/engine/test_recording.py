import copy

import pytest
import torch
import torch.nn.functional as F
from torchmetrics import MeanMetric, MeanSquaredError, MetricCollection, SumMetric
from torchmetrics.classification import MulticlassAccuracy, MulticlassPrecision, MulticlassRecall
from torchmetrics.wrappers import Running

import fulmen
from tests.helpers import Rows, batches, classifier, classify, loader, mlp, sgd, trainer
from tests.run.sweeps import fit_with_crashes


def accuracy():
    return MulticlassAccuracy(3, average="micro")


def scores(data):
    x, y = map(torch.cat, zip(*data, strict=True))
    logits = mlp()(x)
    return F.cross_entropy(logits, y).item(), (logits.argmax(1) == y).float().mean().item()


def test_several_loaders_each_get_their_own_weighted_means():
    first, second = batches([9, 2]), batches([1, 5, 7], seed=1)
    module = classifier(metrics={"test": {"acc": accuracy()}})
    results = trainer().test(module, [loader(first), loader(second)], verbose=False)
    for index, data in enumerate([first, second]):
        names = [f"test_{name}/dataloader_idx_{index}" for name in ("loss", "acc")]
        assert results[index] == pytest.approx(dict(zip(names, scores(data), strict=True)))


def test_rows_hold_the_mean_since_the_last_row_and_callbacks_the_epochs():
    def forward(self, batch, stage):
        return {**classify(self, batch, stage), "log": {"size": len(batch[0])}}

    data, rows, shared = batches([2, 6, 3, 1, 5]), Rows(), accuracy()
    module = classifier(
        forward=forward, optim=sgd(0.0), metrics={"train": {"acc": shared}, "validate": {"acc": shared}}
    )
    run = trainer(max_epochs=1, logger=rows, log_every_n_steps=2, num_sanity_val_steps=1)
    run.fit(module, loader(data), loader(data[:2]))
    assert rows.column("train_loss") == pytest.approx([scores(data[at : at + 2])[0] for at in (0, 2, 4)])
    assert [row["step"] for row in rows.rows if "train_loss" in row] == [1, 3, 4]
    assert rows.column("train_size") == [5, 2.5, 5]
    assert rows.column("train_loss_epoch") == pytest.approx([scores(data)[0]])
    logged = {name: value.item() for name, value in run.callback_metrics.items()}
    assert (logged["train_loss"], logged["train_acc"]) == pytest.approx(scores(data))
    assert (logged["val_loss"], logged["val_acc"]) == pytest.approx(scores(data[:2]))


def test_named_losses_and_the_rates_that_were_used():
    def forward(self, batch, stage):
        loss = classify(self, batch, stage)["loss"]
        return {"loss": {"a": loss, "b": 2 * loss}}

    groups = [{"name": "bias", "include": "bias", "lr_scale": 2}]
    optim, rows = {"a": sgd(1.0, modules="net.0", scheduler="ExponentialLR"), "b": sgd(0.5, groups=groups)}, Rows()
    run = trainer(max_epochs=1, logger=rows, log_every_n_steps=1)
    run.fit(classifier(forward=forward, optim=optim), loader(batches([4] * 2)))
    assert rows.column("lr_a") == [1, 0.9]
    assert (rows.column("lr_b"), rows.column("lr_b/bias")) == ([0.5, 0.5], [1, 1])
    assert rows.column("train_loss_b") == [2 * loss for loss in rows.column("train_loss_a")]


def test_self_log_wins_over_an_automatic_name():
    def forward(self, batch, stage):
        self.log("val_loss" if stage == "validate" else "train_loss", 7.0)
        return classify(self, batch, stage)

    module, rows = classifier(forward=forward), Rows()
    run = trainer(max_epochs=1, logger=rows, log_every_n_steps=1)
    run.fit(module, loader(batches([4] * 2)), loader(batches([4])))
    assert (rows.column("train_loss"), rows.column("val_loss")) == ([7, 7], [7])
    assert run.predict(module, loader(batches([4])))[0]["preds"].shape == module(batches([4])[0])["preds"].shape


def test_a_metric_that_forward_updates_is_not_updated_twice():
    def forward(self, batch, stage):
        self.metrics[stage]["seen"].update(len(batch[0]))
        return {**classify(self, batch, stage), "a": torch.ones(2), "b": torch.full((2,), 3.0)}

    metrics = {
        "validate": {"seen": SumMetric(), "m.s.e": (MeanSquaredError(), "a", "b")},
        "predict": {"seen": SumMetric()},
    }
    module, run = classifier(forward=forward, metrics=metrics), trainer()
    (result,) = run.validate(module, loader(batches([4, 3])), verbose=False)
    assert (result["val_seen"], result["val_m.s.e"]) == (7, 4)
    run.predict(module, loader(batches([5])))
    assert module.metrics["predict"]["seen"].compute() == 5
    assert not run.callback_metrics


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (accuracy, {"MulticlassAccuracy"}),
        (lambda: [accuracy(), MulticlassRecall(3)], {"MulticlassAccuracy", "MulticlassRecall"}),
        (
            lambda: MetricCollection({"p": MulticlassPrecision(3), "r": MulticlassRecall(3)}, prefix="x_"),
            {"x_p", "x_r"},
        ),
        (lambda: {"r": MulticlassRecall(3, average=None)}, {"r_0", "r_1", "r_2"}),
    ],
)
def test_every_form_of_metrics(given, names):
    (result,) = trainer().validate(classifier(metrics={"validate": given()}), loader(batches([9])), verbose=False)
    assert set(result) == {"val_loss"} | {f"val_{name}" for name in names}


def test_the_table_says_what_will_run(said):
    optim = {"head": sgd(modules="net.2", frequency=2, gradient_clip_val=0.5), "body": {"scheduler": {"warmup": 3}}}
    trainer(max_epochs=2, gradient_clip_val=2).fit(classifier(optim=optim), loader(batches([2] * 5)))
    (table,) = said["INFO"]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines() if "|" in line]
    assert cells[1:] == [
        ["head", "SGD", "modules=net.2", "2", "21", "0.1", "constant", "-", "2", "norm 0.5"],
        ["body", "AdamW", "the rest", "2", "30", "0.001", "warmup 3, CosineAnnealingLR", "10 steps", "1", "norm 2"],
    ]


UNEVEN = batches([4, 2, 6, 5, 3])


def rows_of(batch, epoch):
    """A value for each sample. The first batch has the largest, and each epoch has smaller ones."""
    return batch[0][:, 0] + 10 * (len(batch[0]) == 4) - epoch


def history_after_crashes(forward, steps, **attributes):
    """Each name's logged values, from two epochs of five steps."""

    def build():
        return {"given": classifier(forward=forward, optim=sgd(), **copy.deepcopy(attributes)), "on": loader(UNEVEN)}

    fit_with_crashes("run", build, *steps)
    return {name: [value for _, value in pairs] for name, pairs in fulmen.Run("run").history.items()}


@pytest.mark.parametrize("steps", [[5], [2, 8]], ids=["between epochs", "in mid-epoch"])
def test_a_logged_metric_covers_just_its_epoch_after_a_resume(steps):
    def forward(self, batch, stage):
        self.own.update(rows_of(batch, self.current_epoch))
        self.log("own", self.own, on_step=False, on_epoch=True)
        return classify(self, batch, stage)

    expected = [torch.cat([rows_of(batch, epoch) for batch in UNEVEN]).mean().item() for epoch in (0, 1)]
    assert history_after_crashes(forward, steps, own=MeanMetric())["own"] == pytest.approx(expected)


@pytest.mark.parametrize("steps", [[5], [2, 7, 8]], ids=["between epochs", "in mid-epoch"])
def test_logged_means_sums_and_maxima_cover_the_whole_epoch_after_a_resume(steps, said):
    reductions = {"mean": torch.mean, "sum": torch.sum, "max": torch.max}

    def forward(self, batch, stage):
        for name, reduce in reductions.items():
            self.log(name, reduce(rows_of(batch, self.current_epoch)), on_step=False, on_epoch=True, reduce_fx=name)
        return classify(self, batch, stage)

    history = history_after_crashes(forward, steps)
    for name, reduce in reductions.items():
        expected = [reduce(torch.cat([rows_of(batch, epoch) for batch in UNEVEN])).item() for epoch in (0, 1)]
        assert history[name] == pytest.approx(expected), name
    assert not any("self.log" in warning for warning in said["WARNING"])


@pytest.mark.parametrize("on_step", [True, False], ids=["each step", "each epoch"])
def test_a_running_metric_is_logged(on_step):
    def forward(self, batch, stage):
        self.running(float(len(batch[0])))
        self.log("running", self.running, on_step=on_step, on_epoch=not on_step)
        return classify(self, batch, stage)

    module, rows = classifier(forward=forward, running=Running(SumMetric(), window=2)), Rows()
    trainer(max_epochs=1, logger=rows, log_every_n_steps=1).fit(module, loader(UNEVEN))
    assert rows.column("running") == ([4, 6, 8, 11, 8] if on_step else [8])
