"""With the backend "cpu:gloo", Lightning and fulmen take the branches that they take for NCCL."""

import os
import signal
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import TensorDataset
from torchmetrics import SumMetric

import fulmen
from fulmen._support.memory import is_out_of_memory
from tests.helpers import (
    assert_same,
    batches,
    classifier,
    classify,
    is_a_trial,
    loader,
    mlp,
    sgd,
    slow,
    train_by_hand,
    trainer,
)
from tests.processes import flags_for, on_kept_ranks, on_ranks, rank, whole_weights
from tests.run.sweeps import At, fit


@pytest.fixture(autouse=True)
def backend():
    os.environ["TEST_BACKEND"] = "cpu:gloo"


def count_labels(self, batch, stage):
    return classify(self, batch, stage) | {"num_items": (batch[1] >= 0).sum()}


def probed(ranks, waits, stops, **batching):
    """Fused Adam can skip a step by itself on the CPU too, so a probe can be made to take a GPU's path."""
    ((x, y),), run_dir = batches([70]), f"run {ranks} {waits} {stops}"
    y[::3] = -100
    for steps in stops:
        torch.manual_seed(0)
        module, optim = (
            classifier(forward=count_labels, optim=sgd()),
            sgd() | {"optimizer": {"type": "AdamW", "lr": 0.1}},
        )
        probe = fulmen.callbacks.OnlineProbe("probe", "preds", "target", torch.nn.Linear(3, 3), optim=optim)
        data = fulmen.DataModule(TensorDataset(x, y), **batching)
        flags = {"deterministic": True, "log_every_n_steps": 3, **(flags_for("ddp") if ranks > 1 else {})}
        with mock.patch("fulmen.engine.callback_loop.can_skip_on_device", return_value=not waits):
            fit(run_dir, module, data, max_steps=steps, callbacks=probe, **flags | {"devices": ranks})
    return probe.network.state_dict(), fulmen.Run(run_dir).history["train_probe_loss_epoch"][-1][1]


def probed_in_passes(ranks):
    return [probed(ranks, *case, batch_size=4, global_batch_size=20) for case in ((False, [8]), (False, [5, 8]))]


@pytest.mark.slow
def test_a_probe_that_never_waits_has_the_same_bits_on_any_ranks_and_after_a_resume():
    whole, resumed = on_kept_ranks(probed_in_passes, 3, ranks=3)[0]
    alone, waiting = (probed(1, waits, [8], batch_size=4, global_batch_size=20) for waits in (False, True))
    assert_same([whole, resumed], [alone, alone], exactly=True)
    assert_same(alone, waiting, atol=1e-5, rtol=1e-5)


def probed_on_two_ranks():
    return probed(2, False, [8], batch_size=10)


def test_a_probe_that_never_waits_averages_over_ranks():
    assert_same(on_kept_ranks(probed_on_two_ranks)[0], probed(1, True, [8], batch_size=20), atol=1e-5, rtol=1e-5)


def validate_then_fit():
    module, data = classifier(optim=sgd()), batches([4, 4])
    running = trainer(max_epochs=1, **flags_for("fsdp"))
    running.validate(module, loader(data), verbose=False)
    running.fit(module, loader(data))
    return whole_weights(module.net), dist.get_backend(), running.validate_loop.inference_mode


def test_fsdp2_trains_after_a_validation():
    weights, *settings = on_kept_ranks(validate_then_fit)[0]
    assert_same(weights, train_by_hand(mlp(), batches([4, 4])))
    assert settings == ["cpu:gloo", True]


def broadcasts_in(count):
    calls, original = [], dist.broadcast
    dist.broadcast = lambda *args, **options: calls.append(1) or original(*args, **options)
    trainer(max_epochs=1, **flags_for("ddp")).fit(classifier(), loader(batches([4] * count)))
    dist.broadcast = original
    return len(calls)


def few_and_many():
    return broadcasts_in(2), broadcasts_in(12)


def stopped_by_the_clock():
    def run_out():
        if not rank():  # Rank 0's clock decides.
            timer.load_state_dict({"time_elapsed": {"train": 3600}})

    timer = Timer(timedelta(hours=1))
    running = trainer(max_epochs=1, callbacks=[timer, At(20, run_out)], **flags_for("ddp"))
    with mock.patch.object(dist, "broadcast_object_list", wraps=dist.broadcast_object_list) as broadcast:
        running.fit(classifier(), loader(batches([4] * 30)))
    return running.global_step, broadcast.call_count < 8


def test_a_time_limit_stops_all_ranks_without_a_broadcast_for_each_batch():
    assert on_kept_ranks(stopped_by_the_clock) == [(21, True)] * 2


def test_no_batch_has_a_broadcast():
    few, many = on_kept_ranks(few_and_many)[0]
    assert few == many


def signalled(target):
    stop = At(3, lambda: os.kill(os.getpid(), signal.SIGTERM) if rank() == target else None)
    running = trainer(max_epochs=1, callbacks=stop, **flags_for("ddp"))
    with pytest.raises(SIGTERMException):
        running.fit(classifier(), loader(batches([4] * 9)))
    return running.global_step


@pytest.mark.parametrize("target", [0, 1])
def test_under_the_stock_trainer_one_ranks_sigterm_stops_all(target):
    assert on_ranks(signalled, target) == [4, 4]


def split_layers(module, mesh):
    parallelize_module(module.net, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if mesh["data_parallel"].size() > 1:
        fully_shard(module.net, mesh=mesh["data_parallel"])


def tensor_parallel(replicas):
    ((x, y),) = batches([22])
    for epochs in (1, 2):
        metrics = {"validate": {"labels": (SumMetric(), "target")}}
        module = classifier(optim=sgd(gradient_clip_val=0.1), parallelize=split_layers, metrics=metrics)
        data = fulmen.DataModule(*[TensorDataset(x, y)] * 2, batch_size=8 // replicas, shuffle=False)
        strategy = ModelParallelStrategy(data_parallel_size=replicas, tensor_parallel_size=2)
        result = fit("run", module, data, max_epochs=epochs, strategy=strategy, devices=2 * replicas)
    return whole_weights(module.net), result.metrics


@pytest.mark.parametrize("replicas", [1, slow(2)])
def test_tensor_parallelism_trains_resumes_and_counts_each_sample_once(replicas):
    ((x, y),), net = batches([22]), mlp()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for rows, labels in [*zip(x.split(8), y.split(8), strict=True)] * 2:
        torch.nn.functional.cross_entropy(net(rows), labels).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    weights, metrics = on_ranks(tensor_parallel, replicas, ranks=2 * replicas)[0]
    assert_same(weights, net)
    assert metrics["val_loss"] == pytest.approx(torch.nn.functional.cross_entropy(net(x), y).item())
    assert metrics["val_labels"] == y.sum()


def shards_under_tensor_parallelism(replicas):
    def forward(self, batch, stage):
        if stage == "fit" and not is_a_trial(self):
            seen.extend(batch[2].tolist())
        return classify(self, batch, stage)

    ((x, y),), seen = batches([24]), []
    shards = fulmen.Shards(list(range(4)), lambda first: ((x[n], y[n], n) for n in range(first, 24, 4)))
    module = classifier(forward=forward, optim=sgd(), parallelize=split_layers)
    strategy = ModelParallelStrategy(replicas, 2)
    fit("run", module, fulmen.DataModule(shards, batch_size=3), max_epochs=1, strategy=strategy, devices=2 * replicas)
    return seen[: 24 // replicas]  # The run ends with one more forward, for its recipe.


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("replicas", [1, 2])
def test_shards_under_tensor_parallelism_give_each_sample_once(replicas):
    seen = on_ranks(shards_under_tensor_parallelism, replicas, ranks=2 * replicas)
    assert seen[::2] == seen[1::2] and sorted(number for one in seen[::2] for number in one) == list(range(24))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("MPS backend out of memory (MPS allocated: 17.50 GB, max allowed: 18.13 GB).", True),
        ("Invalid buffer size: 48.00 GB", True),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", True),
        ("Unable to find a valid cuDNN algorithm to run convolution", True),
        (
            "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input.",
            True,
        ),
        ("FIND was unable to find an engine to execute this computation", True),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", False),
    ],
)
def test_the_ways_in_which_devices_run_out_of_memory(text, expected):
    assert is_out_of_memory(RuntimeError(text)) == expected
