"""Named sets, evaluation's own batches, and items that are batches already."""

import datasets
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, default_collate
from torchmetrics.classification import MulticlassAccuracy

import fulmen
from fulmen import callbacks as cb
from tests import processes
from tests.data.runs import check_resumes, flat
from tests.helpers import (
    QUIET,
    Stream,
    assert_same,
    batches,
    classifier,
    classify,
    mlp,
    sgd,
    slow,
    train_by_hand,
    trainer,
)

TRAIN, EASY, HARD = (TensorDataset(*batch) for batch in batches([16, 7, 5]))


def logging(self, batch, stage):
    self.log(f"{stage}_mean", batch[0].mean())
    return classify(self, batch, stage)


@pytest.mark.parametrize("sets", [{"easy": EASY}, {"easy": EASY, "hard": HARD}], ids=len)
def test_monitor_metrics_and_callbacks_know_sets_by_name(sets):
    metrics = {stage: {"acc": MulticlassAccuracy(3, average="micro")} for stage in ("validate", "test")}
    module, data = classifier(forward=logging, metrics=metrics), fulmen.DataModule(TRAIN, sets, sets, batch_size=4)
    watchers = [cb.OnlineProbe("probe", "preds", "target", nn.Linear(3, 3)), cb.RankMe("rank", "preds")]
    result = fulmen.fit(module, data, run_dir="run", max_epochs=2, monitor="val_acc/easy", callbacks=watchers, **QUIET)
    tested = trainer().test(module, data, verbose=False)
    for (name, dataset), found in zip(sets.items(), tested, strict=True):
        x, y = dataset.tensors
        loss, accuracy = F.cross_entropy(module.net(x), y).item(), (module.net(x).argmax(1) == y).float().mean().item()
        expected = {f"test_loss/{name}": loss, f"test_acc/{name}": accuracy, f"test_mean/{name}": x.mean().item()}
        assert found == pytest.approx(expected, abs=1e-6)
        assert result.metrics[f"val_loss/{name}"] == pytest.approx(loss)
        assert {f"val_probe_acc/{name}", f"val_rank/{name}"} <= result.metrics.keys()
    assert not [name for name in result.metrics if "dataloader_idx" in name]
    assert fulmen.check(classifier(), data, accelerator="cpu").ok


def test_a_dataset_dict_names_its_splits():
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict({"x": [1]}) for name in ("matched", "other")})
    assert [loader.name for loader in fulmen.DataModule(val=splits).val_dataloader()] == ["matched", "other"]


def test_evaluation_has_its_own_size_and_collation():
    data = fulmen.DataModule(*[range(10)] * 4, batch_size=4, collate_fn=len, eval_batch_size="6", eval_collate_fn=sum)
    assert list(data.train_dataloader()) == [4, 4, 2]
    assert [list(loader()) for loader in (data.val_dataloader, data.test_dataloader, data.predict_dataloader)] == [
        [15, 30]
    ] * 3


def train_on_ready_batches(wrap, ranks):
    module, flags = classifier(optim=sgd()), processes.flags_for("ddp") if ranks > 1 else {}
    data = fulmen.DataModule(wrap(batches([3, 5, 2])), batch_size=None, shuffle=False)
    trainer(max_epochs=1, accumulate_grad_batches=2 // ranks, **flags).fit(module, data)
    return module.net


@pytest.mark.parametrize(("wrap", "ranks"), [(list, 1), (Stream, 1), slow(list, 2)])
def test_items_that_are_batches_already(wrap, ranks):
    first, second, third = batches([3, 5, 2])
    found = processes.on_ranks(train_on_ready_batches, wrap, ranks)[0] if ranks > 1 else train_on_ready_batches(wrap, 1)
    assert_same(found, train_by_hand(mlp(), [[first, second], third]))


def test_they_are_shuffled_converted_and_resumed():
    ready = [list(range(10 * n, 11 * n + 1)) for n in range(6)]
    epochs = check_resumes(
        lambda: fulmen.DataModule(ready, batch_size=None, collate_fn=default_collate, seed=0), [2, 7]
    )
    assert sorted(epochs[0]) == ready and flat(epochs[0]) != flat(epochs[1])
    assert torch.is_tensor(next(iter(fulmen.DataModule([EASY.tensors[0].numpy()], batch_size=None).train_dataloader())))
