"""Batches as other fields write them: graphs, packed and time-major sequences, and detection's lists."""

import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool

import fulmen
from tests.helpers import (
    assert_same,
    batches,
    classifier,
    classify,
    is_a_trial,
    loader,
    mlp,
    sgd,
    train_by_hand,
    trainer,
)
from tests.processes import on_ranks
from tests.run.stops import FLAGS


def graphs():
    return [
        Data(torch.randn(n, 4), torch.randint(n, (2, 2 * n)), y=torch.randint(3, (1,)))
        for n in torch.randint(2, 6, (33,)).tolist()
    ]


def on_graphs(self, batch, stage):
    return {"loss": F.cross_entropy(global_mean_pool(self.net(batch.x, batch.edge_index), batch.batch), batch.y)}


def sequences():
    return [(torch.randn(length, 4), torch.tensor(length % 3)) for length in torch.randint(2, 9, (33,)).tolist()]


def packed(samples):
    return pack_sequence([x for x, _ in samples], enforce_sorted=False), torch.stack([y for _, y in samples])


def on_sequences(self, batch, stage):
    return {"loss": F.cross_entropy(self.net(batch[0])[1][0], batch[1])}


def pictures():
    return [
        (torch.randn(3, side, side + 1), {"boxes": torch.rand(side % 4 + 1, 4)})
        for side in torch.randint(2, 9, (33,)).tolist()
    ]


def as_lists(samples):
    return tuple(zip(*samples, strict=True))


def on_pictures(self, batch, stage):
    losses = [
        (self.net(image.mean((1, 2))) - target["boxes"]).square().mean() for image, target in zip(*batch, strict=True)
    ]
    return {"loss": torch.stack(losses).mean()}


KINDS = {
    "graphs": (graphs, Batch.from_data_list, on_graphs, lambda: GCNConv(4, 3), None),
    "packed": (sequences, packed, on_sequences, lambda: nn.GRU(4, 3), 5),
    "detection": (pictures, as_lists, on_pictures, lambda: nn.Linear(3, 4), 3),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", KINDS)
def test_33_samples_in_batches_of_32_are_one_large_batch(kind, said):
    make_samples, collate, forward, make_net, micro_batch_size = KINDS[kind]
    samples, module = (
        make_samples(),
        fulmen.Module(forward=forward, net=make_net(), optim=sgd(), micro_batch_size=micro_batch_size),
    )
    expected, data = copy.deepcopy(module), fulmen.DataModule(samples, samples, batch_size=32, collate_fn=collate)
    assert fulmen.check(module, data, accelerator="cpu").ok
    (run := trainer(max_epochs=1, accumulate_grad_batches=2)).fit(module, data)
    forward(expected, collate(samples), "fit")["loss"].backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    assert_same(module, expected)
    assert run.callback_metrics["val_loss"].item() == pytest.approx(
        forward(expected, collate(samples), "fit")["loss"].item()
    )
    assert said["WARNING"] == []


def graphs_in_micro_batches():
    """In a process of its own, as a registration lasts."""
    fulmen.register_batch_type(
        Batch, size=len, split=lambda batch, start, stop: Batch.from_data_list(batch[start:stop])
    )

    def forward(self, batch, stage):
        sizes.extend([] if is_a_trial(self) else [batch.num_graphs])
        pooled = global_mean_pool(self.net(batch.x, batch.edge_index), batch.batch)
        return {"loss": F.cross_entropy(pooled, batch.y), "pooled": pooled}

    sizes, samples, head = [], graphs(), nn.Linear(3, 3)
    module = fulmen.Module(forward=forward, net=GCNConv(4, 3), optim=sgd(), micro_batch_size=10)
    expected, expected_head, whole = copy.deepcopy(module), copy.deepcopy(head), Batch.from_data_list(samples)
    probe = fulmen.callbacks.OnlineProbe("probe", "pooled", "y", head, optim=sgd())
    trainer(max_epochs=1, callbacks=[probe]).fit(module, fulmen.DataModule([whole], batch_size=None))
    assert sizes == [10, 10, 10, 3]
    state = forward(expected, whole, "fit")
    (state["loss"] + F.cross_entropy(expected_head(state["pooled"].detach()), whole.y)).backward()
    torch.optim.SGD([*expected.parameters(), *expected_head.parameters()], lr=0.1).step()
    assert_same(module.net, expected.net)
    assert_same(head, expected_head)


def test_registered_graphs_split_into_micro_batches_and_a_probe_reads_their_labels():
    on_ranks(graphs_in_micro_batches, ranks=1)  # It holds the assertions.


def test_a_registered_type_counts_and_splits_inside_a_batch(said):
    class Own:
        def __init__(self, rows):
            self.rows = rows

    def forward(self, batch, stage):
        return classify(self, (batch["own"].rows, batch["y"]), stage)

    fulmen.register_batch_type(Own, size=lambda own: len(own.rows), split=lambda own, a, b: Own(own.rows[a:b]))
    module, data = classifier(forward=forward, optim=sgd(), micro_batch_size=2), batches([5, 3])
    trainer(max_epochs=1, accumulate_grad_batches=2).fit(module, loader([{"own": Own(x), "y": y} for x, y in data]))
    assert_same(module.net, train_by_hand(mlp(), [data]))
    assert said["WARNING"] == []


def time_major(samples):
    return pad_sequence([x for x, _ in samples]), torch.stack([y for _, y in samples])


def on_nodes(self, batch, stage):
    return {"loss": self.net(batch.x, batch.edge_index).square().mean()}


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: (on_sequences, nn.GRU(4, 3), loader([time_major(sequences())])), 33),
        (lambda: (lambda s, b, _: {"loss": s.net(b.tensors).mean()}, nn.Linear(4, 1), loader([Images(4)])), 4),
    ],
)
def test_a_batch_that_does_not_show_its_samples_counts_by_its_loss(make, count, said):
    class Counts(fulmen.callbacks.Callback):
        def on_after_update(self, context, update):
            counts.append(update.num_items)

    (forward, net, data), counts = make(), []
    trainer(max_epochs=2, callbacks=Counts()).fit(fulmen.Module(forward=forward, net=net), data, data)
    assert (counts, said["WARNING"]) == ([count] * 2, [])


class Images:
    def __init__(self, count):
        self.tensors = torch.ones(count, 4)


def counted(self, batch, stage):
    return {"loss": self.net(torch.ones(4)).mean(), "num_items": 4}


@pytest.mark.parametrize(
    ("batch", "named"),
    [
        (lambda: (Images(4), [{"boxes": torch.ones(n, 4)} for n in range(4)]), r"batch\[0\] is a Images"),
        (lambda: Batch.from_data_list(graphs()), "batch is a DataBatch"),
        (lambda: time_major(sequences()), r"batch\[1\] has 33 rows"),
        (
            lambda: {"a": [torch.ones(8, 4), torch.ones(8).long()], "b": [torch.ones(32, 4), torch.ones(32).long()]},
            "has 32 rows",
        ),
    ],
)
def test_what_cannot_be_split_is_refused_by_name_or_named_at_the_first_batch(batch, named, said):
    with pytest.raises(ValueError, match=named):
        trainer(max_epochs=1).fit(
            fulmen.Module(forward=counted, net=nn.Linear(4, 1), micro_batch_size=2), loader([batch()])
        )
    trainer(max_epochs=2).fit(
        fulmen.Module(forward=counted, net=nn.Linear(4, 1), micro_batch_size="auto"), loader([batch()])
    )
    assert ["'auto' will not help" in text for text in said["WARNING"]] == [True]


def test_sizes_that_agree_by_chance_are_refused():
    batch = [torch.ones(3, 2, 2)] * 3, torch.arange(3)
    with pytest.raises(ValueError, match=r"batch\[0\] has 3 items of 3 rows"):
        trainer(max_epochs=1).fit(
            fulmen.Module(forward=counted, net=nn.Linear(4, 1), micro_batch_size=2), loader([batch])
        )


def test_a_count_in_the_state_comes_as_a_list_of_the_micro_batches_counts(said):
    def forward(self, batch, stage):
        return {**on_pictures(self, batch, stage), "boxes": sum(len(target["boxes"]) for target in batch[1])}

    class Boxes(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            self.found = outputs["boxes"]

    samples, module = pictures(), fulmen.Module(forward=forward, net=nn.Linear(3, 4), micro_batch_size=10)
    trainer(max_epochs=1, callbacks=(boxes := Boxes())).fit(module, loader([as_lists(samples)]))
    counts = [len(target["boxes"]) for _, target in samples]
    assert boxes.found == [sum(counts[start : start + 10]) for start in range(0, len(counts), 10)]
    assert not said["WARNING"]


def test_a_list_of_graphs_is_no_loader():
    with pytest.raises(ValueError, match="batch_size=None"):
        fulmen.fit(fulmen.Module(forward=on_nodes, net=GCNConv(4, 3)), graphs()[:1], run_dir="run", **FLAGS)


def all_time_major(samples):
    return (x := torch.stack([x[:2] for x, _ in samples], 1)), x.sum(2)


def test_a_batch_that_is_time_major_throughout(said):
    def module(**keywords):
        def forward(self, batch, stage):
            return {
                "loss": (self.net(batch[0])[0].sum(2) - batch[1]).square().mean(),
                "num_items": batch[1].numel() if self.counts else None,
            }

        return fulmen.Module(forward=forward, net=nn.GRU(4, 3), **keywords)

    data = fulmen.DataModule(sequences(), batch_size=8, collate_fn=all_time_major)
    report = fulmen.check(module(counts=True), data, accelerator="cpu")
    assert (report.ok, report.not_checked) == (True, [])
    with pytest.raises(ValueError, match="would cut the sequences"):
        trainer(max_epochs=1).fit(module(counts=True, micro_batch_size=1), data)
    trainer(max_epochs=1).fit(module(counts=False), data)
    assert said["WARNING"] == []


def test_check_on_graphs_that_forward_changes():
    def forward(self, batch, stage):
        batch.x = self.net(batch.x, batch.edge_index)
        return {"loss": F.cross_entropy(global_mean_pool(batch.x, batch.batch), batch.y, reduction="sum")}

    report = fulmen.check(fulmen.Module(forward=forward, net=GCNConv(4, 3)), DataLoader(graphs(), 8), accelerator="cpu")
    assert (["not a mean" in text for text in report.findings], report.not_checked) == ([True], [])
