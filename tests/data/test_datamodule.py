import functools
import random

import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import fulmen
from tests.helpers import Stream, assert_same, batches, classifier, classify, sgd, slow, trainer
from tests.processes import flags_for, on_ranks, whole_weights
from tests.run.stops import Augmented, AugmentedStream, SaveEverywhere


class Batches(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen.append(batch[0][: outputs.get("num_items")])


def train_on(kind, size, strategy=None, **keywords):
    seen, module = Batches(), classifier(optim=sgd())
    data = fulmen.DataModule(kind(size), seed=5, **keywords)
    trainer(max_epochs=2, callbacks=[seen], **flags_for(strategy) if strategy else {}).fit(module, data)
    return seen.seen, whole_weights(module)


def train_and_evaluate(strategy):
    trained = {kind: train_on(kind, 33, strategy, batch_size=8, num_workers=1) for kind in (Augmented, AugmentedStream)}
    return trained, evaluate(strategy)


@functools.cache
def on_two_ranks(strategy):
    """One launch serves several tests."""
    return on_ranks(train_and_evaluate, strategy)


@pytest.mark.parametrize("strategy", ["ddp", slow("fsdp")])
@pytest.mark.parametrize("kind", [Augmented, AugmentedStream])
def test_two_ranks_of_8_see_the_batches_of_one_of_16(kind, strategy):
    expected, weights = train_on(kind, 33, batch_size=16)
    first, second = (trained[kind] for trained, _ in on_two_ranks(strategy))
    assert_same([torch.cat(pair) for pair in zip(first[0], second[0], strict=True)], expected, exactly=True)
    assert_same(first[1], weights)
    assert [len(batch) for batch in expected] == [16, 16, 1] * 2 and not torch.equal(expected[0], expected[3])


def own_log(self, batch, stage):
    self.log("own", batch[0][:, 0].mean(), sync_dist=True)
    return classify(self, batch, stage)


def evaluate(strategy=None):
    module = classifier(forward=own_log, metrics={"validate": {"acc": MulticlassAccuracy(3)}})
    data = fulmen.DataModule(val=[Augmented(1), Augmented(101)], predict=Augmented(5), batch_size=2, seed=0)
    run = trainer(**flags_for(strategy) | {"use_distributed_sampler": True} if strategy else {})
    return run.validate(module, data, verbose=False), torch.cat([state["preds"] for state in run.predict(module, data)])


@pytest.mark.parametrize("strategy", ["ddp", slow("fsdp")])
def test_1_and_101_samples_on_two_ranks_give_the_single_process_metrics(strategy):
    (expected, predictions), found = evaluate(), [evaluated for _, evaluated in on_two_ranks(strategy)]
    for results, _ in found:
        assert results == [pytest.approx(values, abs=1e-6) for values in expected]
    assert_same(torch.cat([part for _, part in found]).sum(0), predictions.sum(0))


def test_loading_leaves_the_global_generators_alone():
    def draws():
        return torch.rand(1).item(), random.random(), np.random.randn(), np.random.rand()

    lightning.seed_everything(0, verbose=False)
    np.random.randn()  # NumPy makes two, and keeps the second.
    expected = draws()
    lightning.seed_everything(0, verbose=False)
    np.random.randn()  # NumPy makes two, and keeps the second.
    assert len(list(fulmen.DataModule(Augmented(9), batch_size=4).train_dataloader())) == 3
    assert draws() == expected


def test_iterating_a_loader_does_not_disturb_the_epoch_that_is_being_read():
    loader = fulmen.DataModule(range(12), batch_size=4).train_dataloader()
    batches = loader.read(5, None, is_mid_epoch=False)
    first = next(batches)
    assert torch.cat(list(loader)).tolist() != torch.cat(list(loader)).tolist()
    assert sorted(torch.cat([batch.data for batch in (first, *batches)]).tolist()) == list(range(12))


def test_a_collate_fn_may_give_none():
    def unless_low(samples):
        return torch.tensor(samples) if samples[0] > 4 else None

    for sizes in ({"batch_size": 4}, {"batch_size": 2, "global_batch_size": 4}):
        data = fulmen.DataModule(range(12), shuffle=False, collate_fn=unless_low, **sizes)
        found = [None if batch is None else batch.tolist() for batch in data.train_dataloader()]
        assert found == [None, [6, 7] if "global_batch_size" in sizes else None, [8, 9, 10, 11]]


def test_the_seed_is_the_runs_unless_given():
    def first_batch(run_seed, seed=None):
        torch.manual_seed(run_seed)
        return next(iter(fulmen.DataModule(list(range(99)), seed=seed).train_dataloader())).tolist()

    assert first_batch(1) == first_batch(1) == first_batch(2, seed=1) != first_batch(2)


def test_resuming_reads_no_skipped_sample():
    class Counted(Augmented):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    saver, dataset = SaveEverywhere(), Counted(40)
    trainer(max_epochs=1, callbacks=[saver]).fit(classifier(), fulmen.DataModule(Counted(40), batch_size=4))
    trainer(max_epochs=1).fit(classifier(), fulmen.DataModule(dataset, batch_size=4), ckpt_path=saver.paths[7])
    assert dataset.reads == 8


@pytest.mark.parametrize("kind", [list, Stream])
def test_steps_per_epoch_runs_on_across_epochs(kind):
    loader = fulmen.DataModule(kind(range(5)), batch_size=2, steps_per_epoch=2, shuffle=False).train_dataloader()
    assert [[batch.tolist() for batch in loader] for _ in range(2)] == [[[0, 1], [2, 3]], [[4, 0], [1, 2]]]


@pytest.mark.parametrize("kind", [list, Stream])
def test_drop_last_and_collate_fn(kind):
    data = fulmen.DataModule(*[kind(range(5))] * 2, batch_size=2, shuffle=False, drop_last=True, collate_fn=sum)
    assert (list(data.train_dataloader()), list(data.val_dataloader())) == ([1, 5], [1, 5, 4])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fulmen.DataModule([1], []), "val: the dataset is empty"),
        (lambda: fulmen.DataModule(DataLoader([1])), "train: expected a dataset, got a DataLoader"),
        (lambda: fulmen.DataModule([1], batch_size="atuo"), "Did you mean 'auto'"),
        (lambda: fulmen.DataModule([1], drop_last=True).train_dataloader(), "do not fill one batch of 32"),
        (lambda: trainer().test(classifier(), fulmen.DataModule([1])), "no test dataset"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_tensor_dataset_gives_what_torch_gives():
    dataset = TensorDataset(*batches([9])[0])
    assert_same(list(fulmen.DataModule(val=dataset, batch_size=4).val_dataloader()), list(DataLoader(dataset, 4)))
