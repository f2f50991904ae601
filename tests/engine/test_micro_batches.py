"""Micro-batches, and running out of memory."""

import copy
import weakref

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import SumMetric

import fulmen
from tests.helpers import Rows, assert_same, batches, classifier, classify, loader, mlp, sgd, train_by_hand, trainer


class FailInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError("out of memory")


def cramped(self, batch, stage):
    """Runs out of memory above `self.room` samples, after it has changed a metric, a buffer and some gradients."""
    x, y = batch
    self.metrics[stage]["seen"].update(len(x))
    self.counter.seen += len(x)
    self.log(f"{stage}_size", float(len(x)), on_step=False, on_epoch=True, reduce_fx="sum")
    assert all(reference() is None for reference in self.failed), "a failed try still holds memory"
    hidden = self.net[:2](x)
    if len(x) > self.room:
        self.failed.append(weakref.ref(hidden))
        if self.where == "forward" or stage != "fit":
            torch.empty(2**60, dtype=torch.uint8)
        hidden = FailInBackward.apply(hidden)
    return {"loss": nn.functional.cross_entropy(self.net[2](hidden), y)}


def cramped_module(room, where="forward"):
    counter = nn.Module()
    counter.register_buffer("seen", torch.tensor(0))
    metrics = {stage: {"seen": SumMetric()} for stage in ("fit", "validate")}
    settings = {"room": room, "where": where, "counter": counter, "failed": [], "metrics": metrics}
    return classifier(forward=cramped, optim=sgd(), micro_batch_size="auto", **settings)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_recovery_in_the_middle_of_a_window_leaves_no_trace(where, said):
    data, module = batches([3, 11, 11, 2]), cramped_module(3, where)
    run = trainer(max_epochs=1, accumulate_grad_batches=2)
    run.fit(module, loader(data), loader(batches([7])))
    assert_same(module.net, train_by_hand(mlp(), [data[:2], data[2:]]))
    logged = run.callback_metrics
    assert (logged["train_seen"], logged["fit_size"], logged["val_seen"], module.counter.seen) == (27, 27, 7, 27)
    assert len(module.failed) == 4  # 11 and 6 in training, 7 and 4 in validation: the size is remembered.
    assert [text.rpartition(" of ")[2] for text in said["INFO"][1:]] == ["3.", "2."]


def test_failing_at_one_sample_raises_the_original_error_with_advice():
    module = cramped_module(0, "backward")
    module.failed = type("Forgetful", (list,), {"append": lambda *_: None})()
    with pytest.raises(torch.OutOfMemoryError) as caught:
        trainer(max_epochs=1).fit(module, loader(batches([4])))
    assert "down to one sample" in caught.value.__notes__[0]


def test_other_errors_are_not_swallowed():
    calls = []

    def forward(self, batch, stage):
        calls.append(stage)
        raise RuntimeError("shapes do not match")

    with pytest.raises(RuntimeError, match="shapes do not match"):
        trainer(max_epochs=1).fit(classifier(forward=forward, micro_batch_size="auto"), loader(batches([4])))
    assert calls == ["fit"] * 2  # The test of the split, and the batch itself.


def test_callbacks_see_one_joined_state():
    class Reader(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.state = outputs

    def forward(self, batch, stage):
        assert len(batch[0]) <= 3
        self.log("mean", batch[0].mean())
        return classify(self, batch, stage)

    reader, (batch,) = Reader(), batches([8])
    run = trainer(max_epochs=1, callbacks=[reader])
    run.fit(classifier(forward=forward, micro_batch_size=3), loader([batch]))
    assert_same(reader.state, classify(classifier(), batch, "fit"))
    assert run.callback_metrics["mean"].item() == pytest.approx(batch[0].mean().item(), abs=1e-6)


def test_a_list_of_samples_is_weighed_by_their_number():
    def forward(self, batch, stage):
        return {"loss": torch.stack([self.net(sample).mean() for sample in batch]).mean(), "preds": None, "target": 1}

    samples = [x for x, _ in batches([2, 5, 6, 6, 30, 3, 4])]
    whole, split = (
        classifier(forward=forward, optim=sgd()),
        classifier(forward=forward, optim=sgd(), micro_batch_size=2),
    )
    trainer(max_epochs=1).fit(whole, loader([samples]))
    trainer(max_epochs=1, accumulate_grad_batches=2).fit(split, loader([samples[:5], samples[5:]]))
    assert_same(split, whole)


def test_a_piece_may_pass_over_the_metrics():
    def forward(self, batch, stage):
        return {"value": batch if batch[0] else None}

    module = classifier(forward=forward, micro_batch_size=2, metrics={"test": {"sum": (SumMetric(), "value")}})
    assert trainer().test(module, loader([torch.arange(4.0)]), verbose=False) == [{"test_sum": 5}]


@pytest.mark.parametrize("kind", ["DataModule", "plain loader"])
def test_a_short_first_batch_as_wide_as_batch_size_is_not_taken_for_time_major(kind):
    def forward(self, batch, stage):
        return {"loss": nn.functional.mse_loss(self.net(batch[0]), batch[1])}

    rows, expected = TensorDataset(torch.randn(3, 4), torch.randn(3, 4)), nn.Linear(4, 4)
    module = fulmen.Module(forward=forward, net=copy.deepcopy(expected), optim=sgd(), micro_batch_size=2)
    data = fulmen.DataModule(rows, batch_size=4) if kind == "DataModule" else DataLoader(rows, batch_size=4)
    trainer(max_epochs=1).fit(module, data)
    nn.functional.mse_loss(expected(rows.tensors[0]), rows.tensors[1]).backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    assert_same(module.net, expected)


@pytest.mark.parametrize("kind", [int, torch.as_tensor], ids=["int", "tensor"])
@pytest.mark.parametrize("counts", [[3, 1], [2, 2]], ids=str)
def test_a_whole_number_is_never_joined_to_one_guess(counts, kind, said):
    class Reader(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.state = outputs

    def forward(self, batch, stage):
        return classify(self, batch, stage) | {"count": kind(batch[1].sum()), "log": {"ones": kind(batch[1].sum())}}

    labels = torch.tensor([int(row < count) for count in counts for row in range(4)])
    data, reader, rows = loader([(torch.randn(8, 4), labels)]), Reader(), Rows()
    run = trainer(max_epochs=1, callbacks=[reader], logger=rows, log_every_n_steps=1)
    run.fit(classifier(forward=forward, micro_batch_size=4), data, data)
    assert isinstance(reader.state["count"], list)
    assert reader.state["count"] == counts
    for name in ("train_ones", "val_ones"):
        logged = [rows.column(name + suffix) for suffix in ("_sum", "_min", "_max", "")]
        assert logged == [[sum(counts)], [min(counts)], [max(counts)], []]
    assert said["WARNING"] == []


def test_a_whole_number_keeps_its_names_in_a_batch_that_is_not_split():
    def forward(self, batch, stage):
        return classify(self, batch, stage) | {"log": {"rows": len(batch[1])}}

    rows = Rows()
    run = trainer(max_epochs=1, logger=rows, log_every_n_steps=1)
    run.fit(classifier(forward=forward, micro_batch_size=4), loader(batches([6, 3])))
    assert (rows.column("train_rows_sum"), rows.column("train_rows")) == ([6, 3], [])
