import random

import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import fulmen
from tests.helpers import Stream, assert_same, batches, classifier, classify, sgd, trainer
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


def train_on_a_rank(kind, strategy):
    return train_on(kind, 33, strategy, batch_size=8, num_workers=1)


@pytest.mark.parametrize(("kind", "strategy"), [(Augmented, "ddp"), (Augmented, "fsdp"), (AugmentedStream, "ddp")])
def test_two_ranks_of_8_see_the_batches_of_one_of_16(kind, strategy):
    expected, weights = train_on(kind, 33, batch_size=16)
    first, second = on_ranks(train_on_a_rank, kind, strategy)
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


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_1_and_101_samples_on_two_ranks_give_the_single_process_metrics(strategy):
    (expected, predictions), found = evaluate(), on_ranks(evaluate, strategy)
    for results, _ in found:
        assert results == [pytest.approx(values, abs=1e-6) for values in expected]
    assert_same(torch.cat([part for _, part in found]).sum(0), predictions.sum(0))


def test_loading_leaves_the_global_generators_alone():
    def draws():
        return torch.rand(1).item(), random.random(), np.random.rand()

    lightning.seed_everything(0, verbose=False)
    expected = draws()
    lightning.seed_everything(0, verbose=False)
    assert len(list(fulmen.DataModule(Augmented(9), batch_size=4).train_dataloader())) == 3
    assert draws() == expected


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
