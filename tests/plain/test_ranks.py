"""A plain module on several ranks."""

import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fulmen
from tests.helpers import assert_same, slow
from tests.plain.fits import fit, stock_fit
from tests.plain.modules import Adversarial, Classifier, dataset, loaders
from tests.processes import flags_for, on_kept_ranks, whole_weights


def in_passes(ranks, run_dir, epochs):
    module = Classifier(is_noisy=True)
    data = fulmen.DataModule(dataset(44), dataset(7, seed=2), batch_size=4, global_batch_size=12)
    result = fit(module, data, run_dir=run_dir, max_epochs=epochs, devices=ranks, deterministic=True)
    return module.state_dict(), result.metrics


def test_dropout_and_batch_norm_give_the_same_bits_on_one_two_and_three_ranks():
    weights, metrics = in_passes(1, "1", 2)
    for ranks in (2, 3):
        for found, values in on_kept_ranks(in_passes, ranks, str(ranks), 2, ranks=ranks):
            assert_same(found, weights, exactly=True)
            assert values == pytest.approx(metrics)
    on_kept_ranks(in_passes, 3, "changing", 1, ranks=3)
    assert_same(on_kept_ranks(in_passes, 2, "changing", 2)[0][0], weights, exactly=True)


def on_two_ranks(kind, strategy, run_dir, epochs, options):
    module, flags = kind(), flags_for(strategy) | {"use_distributed_sampler": True}
    result = fit(module, *loaders(batch_size=2), run_dir=run_dir, max_epochs=epochs, **flags | options)
    return whole_weights(module), result.metrics


def unshuffled(strategy):
    train, val = loaders(batch_size=2)
    sampler = torch.utils.data.DistributedSampler(train.dataset, 2, int(os.environ["LOCAL_RANK"]), shuffle=False)
    module, flags = Classifier(), flags_for(strategy) | {"use_distributed_sampler": True}
    train = torch.utils.data.DataLoader(train.dataset, 2, sampler=sampler)
    result = fit(module, train, val, max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.5, **flags)
    return whole_weights(module), result.metrics


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_equal_one_large_batch_and_their_means_count_each_sample_once(strategy):
    expected = Classifier()
    stock = stock_fit(expected, *loaders(batch_size=8), max_epochs=2, gradient_clip_val=0.5)
    for weights, metrics in on_kept_ranks(unshuffled, strategy):
        assert_same(weights, expected)
        for name in ("train_loss_epoch", "val_loss"):  # Seven validation samples make the sampler repeat one.
            assert metrics[name] == pytest.approx(stock.callback_metrics[name].item(), rel=1e-5)


class Noisy(Classifier):
    def __init__(self):
        super().__init__(is_noisy=True)


class OneRankSkips(Noisy):
    def training_step(self, batch, batch_idx):
        return None if (self.global_rank, batch_idx % 2) == (1, 1) else super().training_step(batch, batch_idx)


class WithoutForward(Noisy):
    """Its steps call the networks, and one parameter is the module's own."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(3))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.scale * self.head(self.body(batch[0])), batch[1])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("kind", "strategy", "options"),
    [
        (Noisy, "ddp", {"micro_batch_size": 2}),
        (OneRankSkips, "ddp", {}),
        (Adversarial, "ddp", {"strategy": "ddp_find_unused_parameters_true"}),
        (WithoutForward, "fsdp", {}),
        slow(Noisy, "fsdp", {"sharded_checkpoints": True}),
        slow(Noisy, "ddp", {"precision": "bf16-mixed"}),
    ],
)
def test_the_ranks_agree_and_a_longer_run_goes_on_to_the_bit(kind, strategy, options):
    first, second = on_kept_ranks(on_two_ranks, kind, strategy, "whole", 2, options)
    parameters = dict(kind().named_parameters())
    assert all(torch.equal(first[0][name], second[0][name]) for name in parameters)
    assert not any(torch.equal(first[0][name], parameters[name]) for name in parameters if name.endswith("weight"))
    for epochs in (1, 2):
        resumed = on_kept_ranks(on_two_ranks, kind, strategy, "resumed", epochs, options)
    assert_same(resumed[0], first, exactly=True)
    assert Path("resumed/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


class Gathering(Classifier):
    def on_validation_epoch_start(self):
        self.labels = []

    def validation_step(self, batch, batch_idx):
        self.labels.append(batch[1])

    def on_validation_epoch_end(self):
        self.log("gathered", float(self.all_gather(torch.cat(self.labels)).numel()))


def test_all_gather_gets_equal_shapes_though_a_sample_of_padding_is_left_out():
    for _, metrics in on_kept_ranks(on_two_ranks, Gathering, "ddp", "run", 1, {}):
        assert metrics["gathered"] == 8  # As under Lightning, one of the seven is there twice.
