"""No sample is lost or repeated, whatever gives the data."""

import functools
import os
import signal
import types

import datasets
import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils import data as td
from torchdata.stateful_dataloader import StatefulDataLoader

import fulmen
from tests.helpers import assert_same, batches, classifier, classify, is_a_trial, loader, sgd, slow, trainer
from tests.processes import flags_for, on_kept_ranks, on_ranks, rank
from tests.run.stops import FLAGS, Augmented, SeekingStream, check_every_checkpoint_of_fit, noisy_module


def numbers(self, batch, stage):
    values = batch["n"] if isinstance(batch, dict) else batch
    self.notes.seen += values.tolist() if stage == "fit" and not is_a_trial(self) else []
    return {"loss": self.net(values.float()[:, None]).square().mean()}


def seen_in(run_dir, *data, **options):
    module = fulmen.Module(forward=numbers, net=nn.Linear(1, 1), optim=sgd(0), notes=types.SimpleNamespace(seen=[]))
    fulmen.fit(module, *data, run_dir=run_dir, **{"seed": 0, **FLAGS, **options})
    return module.notes.seen


def table(size):
    return datasets.Dataset.from_dict({"n": list(range(size))}).with_format("torch")


HUGGING_FACE = {
    "indexed": lambda: table(200),
    "streamed": lambda: table(200).to_iterable_dataset(4),
    "shuffled": lambda: table(200).to_iterable_dataset(4).shuffle(seed=0, buffer_size=50),
    "shuffled and mapped": lambda: (
        table(200).to_iterable_dataset(4).shuffle(seed=0, buffer_size=50).map(dict, batched=True, batch_size=7)
    ),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", [slow("indexed"), "streamed", slow("shuffled"), "shuffled and mapped"])
@pytest.mark.parametrize("workers", [0, slow(1)])
def test_hugging_face_data_resumes_exactly(kind, workers):
    def run(run_dir, steps):
        return seen_in(
            run_dir, fulmen.DataModule(HUGGING_FACE[kind](), batch_size=10, num_workers=workers), max_steps=steps
        )

    whole = run("whole", 45)
    assert sorted(whole[:200]) == sorted(whole[200:400]) == list(range(200))
    assert run("run", 7) + run("run", 20) + run("run", 45) == whole


def test_a_stateful_loader_over_a_shuffled_stream():
    def run(run_dir, steps):
        return seen_in(run_dir, StatefulDataLoader(HUGGING_FACE["shuffled"](), 10), max_steps=steps)

    assert run("run", 7) + run("run", 30) == run("whole", 30)


@pytest.mark.parametrize("stream", [lambda: SeekingStream(list(range(43))), lambda: table(43).to_iterable_dataset()])
@pytest.mark.parametrize("workers", [0, slow(1)])
def test_a_seeking_stream_with_drop_last_fills_every_epoch(stream, workers):
    def run(run_dir, epochs):
        return seen_in(
            run_dir, fulmen.DataModule(stream(), batch_size=10, drop_last=True, num_workers=workers), max_epochs=epochs
        )

    assert len(whole := run("whole", 5)) == 200
    assert run("run", 2) + run("run", 5) == whole


def test_an_epoch_without_a_batch_is_an_error():
    for run in (
        lambda data: fulmen.fit(classifier(), data, run_dir="run", max_steps=9, **FLAGS),
        lambda data: trainer(max_steps=9).fit(classifier(), data),
    ):
        with pytest.raises(ValueError, match="no batch in epoch 1"):
            run(iter(batches([2] * 3)))


class SplitByNode(td.IterableDataset):
    """It does what a WebDataset with `nodesplitter=split_by_node` does."""

    def __iter__(self):
        return iter(range(torch.distributed.get_rank(), 16, 2))


class Shuffled(td.IterableDataset):
    def __init__(self, chance):
        self.chance = chance

    def __iter__(self):
        return iter(self.chance.permutation(8).tolist())


def on_two_ranks(kind, **settings):
    given = {
        "split": lambda: split_dataset_by_node(table(40), rank(), 2),
        "split stream": lambda: split_dataset_by_node(table(40).to_iterable_dataset(2), rank(), 2),
        "other sizes": lambda: torch.arange(8 + rank()),
        "other samples": lambda: torch.arange(8) + rank(),
        "by node": SplitByNode,
        "mixed": lambda: fulmen.Mixture({"web": SplitByNode()}, {"web": 1}),
        "the same": lambda: torch.arange(8),
        "rounded": lambda: torch.arange(8).double() + 1e-9 * rank(),
        "own generator": lambda: Shuffled(np.random.default_rng()),
        "global generator": lambda: Shuffled(np.random),
    }[kind]()
    module = fulmen.Module(forward=numbers, net=nn.Linear(1, 1), optim=sgd(0), notes=types.SimpleNamespace(seen=[]))
    try:
        trainer(max_epochs=1, **flags_for("ddp")).fit(module, fulmen.DataModule(given, batch_size=2, **settings))
    except ValueError as error:
        return "refused" if "must hold the same data" in str(error) and not module.notes.seen else error
    return list(map(round, module.notes.seen))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(kind, {}) for kind in ("split", "split stream", "other sizes", "other samples", "by node")]
    + [("by node", {"seed_samples": False}), ("by node", {"num_workers": 1}), ("mixed", {"steps_per_epoch": 2})],
)
def test_ranks_that_hold_other_data_are_refused_before_the_first_step(kind, settings):
    assert on_kept_ranks(functools.partial(on_two_ranks, kind, **settings)) == ["refused"] * 2


@pytest.mark.parametrize("kind", ["the same", "rounded", "own generator", "global generator"])
def test_ranks_that_hold_the_same_data_share_it(kind):
    first, second = on_kept_ranks(functools.partial(on_two_ranks, kind, seed_samples=False))
    assert sorted(first + second) == list(range(8))


class EpochBatches:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(torch.randperm(32, generator=torch.Generator().manual_seed(self.epoch)).view(8, 4).tolist())


SAMPLERS = {
    "SubsetRandomSampler": lambda: td.SubsetRandomSampler(range(32)),
    "with a generator": lambda: td.SubsetRandomSampler(range(32), torch.Generator().manual_seed(1)),
    "WeightedRandomSampler": lambda: td.WeightedRandomSampler([1.0] * 32, 32, replacement=False),
    "RandomSampler": lambda: td.RandomSampler(range(32)),
    "SequentialSampler": lambda: td.SequentialSampler(range(32)),
}


def with_samplers(ranks, names):
    def run(name, run_dir, steps):
        flags = flags_for("ddp") | {"use_distributed_sampler": True} if ranks > 1 else {}
        data = td.DataLoader(torch.arange(32), 8 // ranks, sampler=SAMPLERS[name]())
        return seen_in(name + run_dir, data, max_steps=steps, **flags)

    return {name: (run(name, "whole", 8), run(name, "", 2) + run(name, "", 5) + run(name, "", 8)) for name in names}


@pytest.mark.parametrize(("ranks", "names"), [(2, ["with a generator"]), slow(1, [*SAMPLERS]), slow(2, [*SAMPLERS])])
def test_torchs_samplers_give_each_sample_once_and_resume(ranks, names):
    found, share = on_ranks(with_samplers, ranks, names, ranks=ranks), 32 // ranks
    for name in names:
        assert all(one[name][0] == one[name][1] for one in found), name
        for epoch in range(2):
            assert sorted(n for one in found for n in one[name][0][epoch * share :][:share]) == list(range(32)), name


def test_whatever_has_set_epoch_gets_it():
    class Shifted(td.Dataset):
        def set_epoch(self, epoch):
            self.shift = 100 * epoch

        def __getitem__(self, index):
            return index + self.shift

    def run(steps):
        return seen_in("run", td.DataLoader(Shifted(), batch_sampler=EpochBatches()), max_steps=steps)

    orders = [torch.randperm(32, generator=torch.Generator().manual_seed(epoch)) + 100 * epoch for epoch in range(3)]
    assert run(11) + run(24) == torch.cat(orders).tolist()


def test_loaders_are_reloaded_at_the_unbroken_runs_epochs():
    class Curriculum(lightning.LightningDataModule):
        def train_dataloader(self):
            return td.DataLoader(torch.arange(4) + 10 * self.trainer.current_epoch, 2)

    def run(steps):
        return seen_in("run", Curriculum(), max_steps=steps, reload_dataloaders_every_n_epochs=2)

    assert run(2) + run(3) + run(7) + run(10) == [n + 10 * epoch for epoch in (0, 0, 2, 2, 4) for n in range(4)]


def two_losses(self, batch, stage):
    parts = [batch] if stage != "fit" else batch.values() if isinstance(batch, dict) else batch
    states = [classify(self, part, stage) for part in parts]
    return {**states[0], "loss": sum(state["loss"] for state in states), "num_items": len(states[0]["target"])}


@pytest.mark.parametrize(
    "join",
    [slow(list), slow(lambda two: dict(zip("ab", two, strict=True))), lambda two: CombinedLoader(two, "min_size")],
)
def test_several_training_loaders_resume_exactly(join, monkeypatch):
    def data():
        return join([td.DataLoader(Augmented(size), 4, shuffle=True) for size in (12, 20)]), td.DataLoader(
            Augmented(4), 4
        )

    monkeypatch.setattr("tests.run.stops.noisy_module", lambda: noisy_module(forward=two_losses))
    check_every_checkpoint_of_fit(data, max_epochs=2)


def test_several_loaders_train_as_under_lightning():
    ours, stock = (classifier(forward=two_losses, optim=sgd()) for _ in range(2))
    data = [loader(batches([4] * 2)), loader(batches([3] * 5, 1))]
    fulmen.fit(ours, data, run_dir="run", max_epochs=2, **FLAGS)
    trainer(max_epochs=2).fit(stock, data)
    assert_same(ours, stock, exactly=True)


@pytest.mark.parametrize("join", [list, lambda two: dict(zip("ab", two, strict=True))])
def test_micro_batches_of_unlike_loaders_are_refused(join):
    with pytest.raises(ValueError, match="micro_batch_size: the training loaders give batches of 8, 32"):
        trainer(max_epochs=1).fit(
            classifier(forward=two_losses, micro_batch_size=4), join([loader(batches([8])), loader(batches([32]))])
        )


def stateful_on_two_ranks():
    data = torch.arange(32)
    seen_in(
        "run",
        StatefulDataLoader(data, 2, sampler=td.DistributedSampler(data, 2, rank())),
        max_steps=3,
        **flags_for("ddp"),
    )


@pytest.mark.slow
def test_a_plain_loader_on_other_ranks_gets_a_true_message(said):
    on_ranks(stateful_on_two_ranks)
    data = torch.arange(32)
    seen_in("run", StatefulDataLoader(data, 2, sampler=td.DistributedSampler(data, 1, 0)), max_steps=5)
    (warning,) = said["WARNING"]
    assert "may repeat or skip samples" in warning and "same sample" not in warning


def test_datasets_of_other_shapes():
    class OnlyMany(td.Dataset):
        def __len__(self):
            return 6

        def __getitems__(self, indices):
            return list(indices)

    assert sorted(
        seen_in("run", fulmen.DataModule(OnlyMany(), [table(3), table(5)], batch_size=4), max_epochs=1)
    ) == list(range(6))
    assert "val_loss/dataloader_idx_1" in open("run/metrics.csv").readline()  # noqa: PTH123, SIM115


X, Y = torch.ones(9, 4), torch.zeros(9).long()


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        (lambda: [fulmen.DataModule((X, Y))], "TensorDataset"),
        (lambda: [fulmen.DataModule([X.numpy(), Y.numpy()])], "TensorDataset"),
        (lambda: [fulmen.DataModule(pd.DataFrame(np.ones((9, 4))))], "TensorDataset"),
        (lambda: [fulmen.DataModule(datasets.DatasetDict(train=table(3)))], "Pass one of its values"),
        (lambda: [pd.DataFrame(np.ones((9, 4)))], "TensorDataset"),
        (lambda: [X, Y], "TensorDataset"),
        (lambda: [table(3)], "got a dataset"),
        (lambda: [batches([2, 2])], "batch_size=None"),
        (
            lambda: [
                td.DataLoader(Y, batch_sampler=type("Sampler", (), {"__iter__": iter, "__len__": lambda _: int("?")})())
            ],
            "__len__",
        ),
    ],
)
def test_what_is_not_data_is_refused_with_the_fix(given, fix):
    with pytest.raises(ValueError, match=fix):
        fulmen.fit(classifier(), *given(), run_dir="run", max_epochs=1, **FLAGS)


RELOADED = {
    "own generator": lambda: td.DataLoader(
        torch.arange(23), 5, shuffle=True, drop_last=True, generator=torch.Generator().manual_seed(1)
    ),
    "seeking stream": lambda: fulmen.DataModule(SeekingStream(range(23)), batch_size=5, drop_last=True),
}


def signalled_late_in_the_second_epoch(name):
    def send(trainer, *_):
        if trainer.global_step == 6:
            os.kill(os.getpid(), signal.SIGTERM)

    sender = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_start=send)
    with pytest.raises(SystemExit):
        seen_in("run", RELOADED[name](), max_epochs=3, reload_dataloaders_every_n_epochs=1, callbacks=[sender])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", RELOADED)
def test_data_that_is_reloaded_in_each_epoch_resumes_after_a_signal(name):
    on_ranks(signalled_late_in_the_second_epoch, name, ranks=1)
    whole, rest = (
        seen_in(folder, RELOADED[name](), max_epochs=3, reload_dataloaders_every_n_epochs=1)
        for folder in ("all", "run")
    )
    assert len(whole) == 60 and rest == whole[35:]
