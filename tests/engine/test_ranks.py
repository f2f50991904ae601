"""Two real processes."""

import math
import os
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint
from torchmetrics.classification import MulticlassAccuracy

import fulmen
from fulmen import callbacks as cb
from fulmen._support import files, messages
from fulmen._support.lightning import saves_shards
from fulmen.checkpoint import reading
from fulmen.engine.parallel.strategies import check_strategy
from tests.engine.test_micro_batches import cramped_module
from tests.helpers import (
    Rates,
    Stream,
    assert_same,
    batches,
    classifier,
    classify,
    fp16,
    loader,
    mlp,
    sgd,
    train_by_hand,
    trainer,
)
from tests.processes import flags_for, on_kept_ranks, on_ranks, rank, whole_weights


def mine(sizes):
    return loader(batches(sizes, seed=rank()))


def both(sizes):
    return [list(pair) for pair in zip(batches(sizes, seed=0), batches(sizes, seed=1), strict=True)]


class Traffic(lightning.Callback):
    def on_train_start(self, trainer, module):
        self.reductions, self.in_backward = [], False
        trainer.model.register_comm_hook(None, self.reduce)

    def reduce(self, state, bucket):
        self.reductions.append(self.in_backward)
        return allreduce_hook(None, bucket)

    def on_before_backward(self, *_):
        self.in_backward = True

    def on_after_backward(self, *_):
        self.in_backward = False


def count_traffic(batch_count):
    traffic = Traffic()
    run = trainer(max_epochs=1, accumulate_grad_batches=4, callbacks=[traffic], log_every_n_steps=1, **flags_for("ddp"))
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reductions,
    ):
        run.fit(classifier(), mine([4] * batch_count))
    return traffic.reductions, gathers.call_count + reductions.call_count


def compare_traffic():
    return count_traffic(8 + 128), count_traffic(20 + 128)  # In the first updates the ranks meet more often.


def test_one_overlapped_all_reduce_and_one_small_collective_per_update():
    (_, few), (reductions, many) = on_kept_ranks(compare_traffic)[0]
    assert reductions == [True] * 37
    assert many - few == 3 * 2


def branching(self, batch, stage):
    x, y, use_extra = batch
    hidden = checkpoint(self.net[:2], x.clone().requires_grad_(), use_reentrant=True)
    logits = self.net[2](hidden) + (self.extra(x) if use_extra else 0)
    return {"loss": nn.functional.cross_entropy(logits, y)}


def branching_module():
    optim = {"optimizer": {"type": "AdamW", "lr": 0.01, "weight_decay": 0.5}, "scheduler": None}
    return classifier(forward=branching, extra=mlp(1), never=mlp(2), optim=optim)


def branching_data(of_rank):
    return [
        (*batch, (index, of_rank) in [(0, 1), (3, 0)]) for index, batch in enumerate(batches([4] * 4, seed=of_rank))
    ]


def train_branching(strategy):
    module = branching_module()
    strategy = DDPStrategy(gradient_as_bucket_view=True) if strategy == "views" else strategy
    trainer(max_epochs=1, **flags_for("ddp") | {"strategy": strategy}).fit(module, loader(branching_data(rank())))
    return module.state_dict()


@pytest.mark.parametrize("strategy", ["ddp", "views"])
def test_parameters_that_one_rank_or_all_leave_unused(strategy):
    expected = branching_module()
    optimizer = torch.optim.AdamW(expected.parameters(), lr=0.01, weight_decay=0.5)
    for pair in zip(branching_data(0), branching_data(1), strict=True):
        optimizer.zero_grad()
        for batch in pair:
            (branching(expected, batch, "fit")["loss"] / 2).backward()
        optimizer.step()
    for weights in on_kept_ranks(train_branching, strategy):
        assert_same(weights, expected)


class Swap(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        module.net[0].requires_grad_(trainer.current_epoch == 1)
        module.net[2].requires_grad_(trainer.current_epoch == 0)


def train_swapping(strategy):
    module = classifier(optim=sgd())
    module.net[0].requires_grad_(False)
    trainer(max_epochs=2, callbacks=[Swap()], **flags_for(strategy)).fit(module, mine([4] * 2))
    return whole_weights(module.net)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_find_unused_parameters_true"])
def test_freezing_and_unfreezing_after_the_start(strategy):
    net = mlp()
    for trained, frozen in ((2, 0), (0, 2)):
        net[trained].requires_grad_(True)
        net[frozen].requires_grad_(False)
        train_by_hand(net, both([4] * 2))
    for weights in on_kept_ranks(train_swapping, strategy):
        assert_same(weights, net)


def train_with_one_nan(strategy):
    data, module = batches([4] * 3, seed=rank()), classifier(optim=sgd())
    data[1][0][0, 0] = math.nan if rank() == 1 else 0
    flags = {"plugins": fp16(init_scale=4.0)} | flags_for("ddp") if strategy == "fp16" else flags_for(strategy)
    trainer(max_epochs=1, **flags).fit(module, loader(data))
    return whole_weights(module.net), module.skipped_updates


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fp16"])
def test_a_nan_on_one_rank_is_skipped_by_all(strategy):
    for weights, skipped in on_kept_ranks(train_with_one_nan, strategy):
        assert skipped == 1
        assert_same(
            weights, train_by_hand(mlp(), both([4] * 3)[::2]), atol=3e-4 if strategy == "fp16" else 1e-6, rtol=0
        )


def disagreeing(self, batch, stage):
    if stage == "validate":
        self.log("own", float(self.current_epoch * (-1 if rank() else 3)))
        self.statistics = self.net[0].running_mean.clone()
    return classify(self, batch, stage)


def train_disagreeing(strategy):
    optim = sgd(scheduler={"type": "ReduceLROnPlateau", "patience": 0}, monitor="own")
    metrics = {stage: {"acc": MulticlassAccuracy(3, average="micro")} for stage in ("fit", "validate")}
    net, rates = nn.Sequential(nn.BatchNorm1d(4), mlp()), Rates()
    module = classifier(forward=disagreeing, net=net, optim=optim, metrics=metrics)
    run = trainer(max_epochs=3, callbacks=[rates], log_every_n_steps=1, **flags_for(strategy))
    run.fit(module, mine([4, 4]), mine([3 + rank()]))
    return (
        {k: v for k, v in run.callback_metrics.items() if k != "own"},
        rates.seen,
        module.statistics,
        whole_weights(net),
    )


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_logged_values_plateaus_and_statistics_agree(strategy):
    first, second = on_kept_ranks(train_disagreeing, strategy)
    assert_same(first[:3], second[:3], exactly=True)
    assert first[1][0][-1] == pytest.approx(0.01)
    net = nn.Sequential(nn.BatchNorm1d(4), mlp()).eval()
    net.load_state_dict(first[3])
    x, y = map(torch.cat, zip(batches([3], seed=0)[0], batches([4], seed=1)[0], strict=True))
    assert first[0]["val_loss"].item() == pytest.approx(nn.functional.cross_entropy(net(x), y).item())
    assert first[0]["val_acc"].item() == pytest.approx((net(x).argmax(1) == y).float().mean().item())


def train_cramped():
    module = cramped_module(2 if rank() else 100, "backward")
    trainer(max_epochs=1, accumulate_grad_batches=2, **flags_for("ddp")).fit(module, mine([2, 8, 8]), mine([5]))
    return module.net.state_dict()


def test_memory_runs_out_on_one_rank_only():
    data = both([2, 8, 8])
    for weights in on_kept_ranks(train_cramped):
        assert_same(weights, train_by_hand(mlp(), [data[0] + data[1], data[2]]))


def train_compiled():
    module, graphs = classifier(optim=sgd()), []
    module.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    trainer(max_epochs=1, accumulate_grad_batches=2, **flags_for("ddp")).fit(module, mine([4] * 2))
    return module.net.state_dict(), len(graphs)


def test_compile_gives_one_graph_under_ddp():
    for weights, graphs in on_ranks(train_compiled):
        assert graphs == 1
        assert_same(weights, train_by_hand(mlp(), [[batch for pair in both([4] * 2) for batch in pair]]))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.scale = nn.Linear(4, 3, bias=False), nn.Parameter(torch.tensor(1.0))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2))
        self.tied = nn.Linear(4, 3, bias=False)
        self.tied.weight = self.embed.weight

    def forward(self, x):
        hidden = self.embed(x)
        for block in self.blocks:
            hidden = block(hidden)
        return hidden * self.scale + self.tied(x)


def blocks_module():
    torch.manual_seed(rank())  # The first rank's weights count.
    optim = {
        "plain": sgd(include="0.0.weight", scheduler={"warmup": 2}),
        "slow": {"optimizer": {"type": "AdamW", "lr": 0.01}, "include": "bias", "frequency": 3},
        "rest": {"optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9}},
    }
    return classifier(net=Transformer(), unused=nn.Linear(2, 2), optim=optim)


def train_blocks(strategy, resume_from=None):
    module = blocks_module()
    saver = ModelCheckpoint(strategy + str(bool(resume_from)), "{step}", every_n_train_steps=1, save_top_k=-1)
    run = trainer(
        max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.1, callbacks=[saver], **flags_for(strategy)
    )
    run.fit(module, mine([4] * 8), ckpt_path=resume_from)
    return whole_weights(module), [name for name, child in module.named_modules() if hasattr(child, "unshard")]


def train_blocks_and_resume(strategy):
    return train_blocks(strategy), [train_blocks(strategy, f"{strategy}False/step={step}.ckpt")[0] for step in (1, 5)]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("strategy", ["fsdp", "fsdp_sharded"])
def test_fsdp2_and_its_checkpoints_match_ddp(strategy):
    expected, _ = on_kept_ranks(train_blocks, "ddp")[0]
    for (weights, units), resumed in on_kept_ranks(train_blocks_and_resume, strategy):
        assert units == ["", "net", "net.blocks.0", "net.blocks.1", "unused"]
        assert_same(weights, expected)
        assert_same(resumed, [weights] * 2, exactly=True)
    if strategy == "fsdp":
        loaded = fulmen.Module.load_from_checkpoint("fsdpFalse/step=8.ckpt", net=Transformer(), unused=nn.Linear(2, 2))
        assert_same(loaded, expected)


def shard_first_layer(module, mesh):
    torch.distributed.fsdp.fully_shard(module.net[0], mesh=mesh["data_parallel"])


def train_partly_sharded():
    module = classifier(optim=sgd(), parallelize=shard_first_layer)
    trainer(max_epochs=1, **flags_for("fsdp")).fit(module, mine([4] * 2))
    with pytest.raises(ValueError, match="'auto' cannot work where layers talk"):
        trainer(max_epochs=1, **flags_for("fsdp")).fit(classifier(micro_batch_size="auto"), mine([4]))
    return whole_weights(module.net)


def test_parameters_outside_every_unit_do_not_drift():
    for weights in on_kept_ranks(train_partly_sharded):
        assert_same(weights, train_by_hand(mlp(), both([4] * 2)))


def test_strategies_that_cannot_be_exact_are_refused():
    with pytest.raises(ValueError, match=r"FSDPStrategy.*FSDP2"):
        check_strategy(mock.Mock(strategy=FSDPStrategy()))
    with pytest.raises(ValueError, match="static_graph"):
        trainer(max_epochs=1, strategy=DDPStrategy(static_graph=True)).fit(classifier(), mine([4]))


class Flicker(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.net[0].requires_grad_(batch_idx == 0)


def sparse_forward(self, batch, stage):
    loss = classify(self, batch, stage)["loss"] + self.table(batch[1]).sum()
    return {"loss": loss, "num_items": 0 if rank() and self.current_epoch else 4}


def train_flickering():
    module = classifier(forward=sparse_forward, table=nn.Embedding(3, 2, sparse=True), optim=sgd())
    module.net[0].requires_grad_(False)
    trainer(max_epochs=2, accumulate_grad_batches=2, callbacks=[Flicker()], **flags_for("ddp")).fit(
        module, mine([4] * 2)
    )
    return module.state_dict()


def test_ranks_agree_with_a_sparse_embedding_no_items_and_freezing_within_a_window():
    first, second = on_kept_ranks(train_flickering)
    assert_same(first, second, exactly=True)
    assert not torch.equal(first["net.0.bias"], mlp()[0].bias)


class BuiltLate(fulmen.Module):
    def configure_model(self):
        self.net = getattr(self, "net", None) or mlp()


def build_late_and_save_afterwards():
    def parallelize(module, mesh):
        calls.append(mesh)
        torch.distributed.fsdp.fully_shard(module, mesh=mesh["data_parallel"])

    calls, flags = [], flags_for("fsdp_sharded")
    optim = {"idle": {"modules": "idle"}, "rest": sgd()}
    module = BuiltLate(forward=classify, parallelize=parallelize, idle=nn.Linear(2, 2), optim=optim)
    result = fulmen.fit(module, mine([4] * 2), run_dir="run", max_epochs=1, accelerator="cpu", **flags)
    result.trainer.validate(module, mine([4]), verbose=False)
    result.trainer.save_checkpoint("after")
    overridden = {"optimizer_state", "load_checkpoint"} & vars(flags["strategy"]).keys()
    return whole_weights(module.net), len(calls), overridden, Path("after").is_file(), saves_shards(flags["strategy"])


def test_parallelize_follows_a_subclasss_configure_model_and_the_strategy_is_left_as_it_came():
    weights, *facts = on_kept_ranks(build_late_and_save_afterwards)[0]
    assert_same(weights, train_by_hand(mlp(), both([4] * 2)))
    assert facts == [1, set(), True, True]
    saved = reading.read(Path("after"))
    assert [state["state"] for state in saved["optimizer_states"]] == [{}, {}]
    assert_same(saved["state_dict"]["net.0.weight"], weights["0.weight"])


def timed_validation():
    def forward(self, batch, stage):
        time.sleep(0.03 * rank())
        return classify(self, batch, stage)

    reports, interval = [], timedelta(seconds=0.05)
    flags = {
        "val_check_interval": interval,
        "accumulate_grad_batches": 4,
        "callbacks": cb.ReportMetrics(reports.append),
    }
    trainer(max_epochs=1, **flags, **flags_for("ddp")).fit(
        module := classifier(forward=forward, optim=sgd()), mine([4] * 16), mine([4])
    )
    return module.net.state_dict(), len(reports)


def test_ranks_of_unlike_speed_agree_on_a_timed_validation():
    weights, validations = on_kept_ranks(timed_validation)[0]
    pairs = both([4] * 16)
    assert_same(weights, train_by_hand(mlp(), [sum(pairs[start : start + 4], []) for start in range(0, 16, 4)]))  # noqa: RUF017
    assert validations > 1


def gathering(self, batch, stage):
    self.all_gather(batch[0])
    return classify(self, batch, stage)


def refusals():
    with pytest.raises(ValueError, match="loaders have 3, 4 batches"):
        trainer(max_epochs=1, **flags_for("ddp")).fit(classifier(), mine([2] * (3 + rank())))
    trainer(max_steps=2, **flags_for("ddp")).fit(classifier(), mine([2] * (3 + rank())))
    with pytest.raises(ValueError, match="stream ends before the others'"):
        data = loader(Stream(batches([2] * (3 + rank()))))
        trainer(max_epochs=1, accumulate_grad_batches=2, **flags_for("ddp")).fit(classifier(), data)
    for size in (5, 7):  # A filler, and a shorter batch.
        data = fulmen.DataModule(val=torch.utils.data.TensorDataset(*batches([size])[0]), batch_size=2)
        with pytest.raises(ValueError, match=r"self\.all_gather: .* uneven shapes"):
            trainer(**flags_for("ddp")).validate(classifier(forward=gathering), data)
    with messages.captured() as warned:
        fulmen.fit(classifier(), mine([2]), run_dir=f"run{rank()}", max_epochs=3, accelerator="cpu", **flags_for("ddp"))
    assert rank() or any("run_dir differs between the ranks" in text for text in warned)
    files.SECONDS_TO_APPEAR = 0.5
    with pytest.raises(ValueError, match="not every rank sees"):  # Only rank 0 finds the checkpoints.
        fulmen.fit(classifier(), mine([2]), run_dir=f"run{rank()}", max_epochs=4, accelerator="cpu", **flags_for("ddp"))
    with mock.patch.object(Path, "exists", lambda path: not rank() and os.path.exists(path)):  # noqa: PTH110, SIM117
        with pytest.raises(ValueError, match="not every rank sees"):
            fulmen.fit(classifier(), mine([2]), run_dir="local", max_epochs=3, accelerator="cpu", **flags_for("ddp"))
    return True


def test_what_would_hang_or_abort_is_refused():
    assert on_ranks(refusals) == [True, True]


def timeout_of_our_group():
    strategy = DDPStrategy(process_group_backend="cpu:gloo", timeout=timedelta(hours=5))
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
        trainer(max_epochs=1, **flags_for("ddp") | {"strategy": strategy}).fit(classifier(), mine([2]))
    return [call.kwargs["timeout"] for call in new_group.call_args_list]


def test_our_own_group_has_the_users_timeout():
    assert on_ranks(timeout_of_our_group)[0] == [timedelta(hours=5)]


def fail_and_go_on():
    class Fail(lightning.Callback):
        def on_train_epoch_start(self, trainer, _):
            assert trainer.current_epoch == 0

    failed = classifier(optim=sgd())
    with pytest.raises(AssertionError):
        fulmen.fit(
            failed, mine([4]), run_dir="run", max_epochs=2, accelerator="cpu", callbacks=Fail(), **flags_for("fsdp")
        )
    dist.barrier()
    fulmen.fit(
        module := classifier(optim=sgd()),
        mine([4]),
        run_dir="run",
        max_epochs=2,
        accelerator="cpu",
        **flags_for("fsdp"),
    )
    return whole_weights(module.net), failed.global_step


def test_a_failed_sharded_run_can_go_on_in_the_same_process():
    assert_same(on_ranks(fail_and_go_on)[0][0], train_by_hand(mlp(), both([4]) * 2))


def with_and_without_validation_within_windows():
    def forward(self, batch, stage):
        if stage == "fit":
            self.centre.lerp_(batch[0].mean(0), 0.5)
        return classify(self, (batch[0] - self.centre, batch[1]), stage)

    found = []
    for interval in (3, 8):
        module, data = classifier(forward=forward, optim=sgd()), loader(batches([4] * 8, seed=rank()))
        module.register_buffer("centre", torch.zeros(4))
        flags = {"accumulate_grad_batches": 2, "val_check_interval": interval, **flags_for("ddp")}
        flags["strategy"] = lightning.pytorch.strategies.DDPStrategy(broadcast_buffers=True)
        trainer(max_epochs=1, **flags).fit(module, data, data)
        found.append(module.net.state_dict())
    return found


def test_a_validation_within_a_window_leaves_each_rank_its_buffers():
    assert_same(*on_kept_ranks(with_and_without_validation_within_windows)[0], exactly=True)
