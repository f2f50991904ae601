"""What each rank holds and reads under FSDP2. benchmarks/memory.py measures the same for a large model."""

import gc
import weakref
import zipfile
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import load_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

import fulmen
from tests.helpers import QUIET, assert_same, batches, classifier, classify, loader, sgd, trainer
from tests.processes import flags_for, on_kept_ranks, rank, whole_weights
from tests.run.sweeps import At, crash

WIDTH, BLOCKS = 62, 6


def deep():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(BLOCKS)]
    return nn.Sequential(nn.Linear(4, WIDTH), *blocks, nn.Linear(WIDTH, 3))


class WholeMatrices(TorchDispatchMode):
    """Finds the most whole weight matrices that have memory at one time. One that is mapped from a file has none."""

    def __init__(self):
        super().__init__()
        self.storages, self.most = {}, 0

    def alive(self):
        self.storages = {key: one for key, one in self.storages.items() if one() is not None}
        return sum(one().nbytes() > 0 and one().resizable() for one in self.storages.values() if one() is not None)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.shape == (WIDTH, WIDTH) and not result.is_meta:
            storage = result.untyped_storage()
            self.storages[id(storage)] = weakref.ref(storage)
            self.most = max(self.most, self.alive())
        return result


class Spoil(lightning.Callback):
    def on_train_end(self, trainer, module):
        module.net[0].bias.data.mul_(2)


CALLBACKS = {
    "monitor": lambda: {"monitor": "val_loss", "mode": "max"},
    "copies": lambda: {
        "callbacks": [
            fulmen.callbacks.EMA("net", decay=0.5),
            fulmen.callbacks.RestoreBest("val_loss", "max"),
            fulmen.callbacks.Rollback(every=1),
        ]
    },
    "end hook": lambda: {"callbacks": [Spoil()]},
}


def fit_deep(run_dir, case, *more, ranks=2, is_sharded=True):
    with torch.device("meta"):
        net = deep()
    module, options = classifier(net=net, optim={"optimizer": "AdamW", "scheduler": None}), CALLBACKS[case]()
    options |= {
        "callbacks": [*options.get("callbacks", []), *more],
        "max_epochs": 3,
        "seed": 0,
        "save_every": 1,
        **QUIET,
    }
    if ranks > 1:
        options |= {"strategy": ModelParallelStrategy(ranks, 1), "devices": ranks, "sharded_checkpoints": is_sharded}
    data = fulmen.DataModule(*(TensorDataset(*rows) for rows in batches([8, 8])), batch_size=4 // ranks)
    fulmen.fit(module, data, run_dir=run_dir, **options)
    return module


def stopped_resumed_and_repeated(case):
    with WholeMatrices() as watcher:
        with pytest.raises(InterruptedError):
            fit_deep("run", case, At(3, crash))
        modules = [fit_deep("run", case), fit_deep("run", case)]
    return watcher.most, [whole_weights(one.net) for one in modules]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("case", CALLBACKS)
def test_with_sharded_checkpoints_only_rank_0_holds_the_whole_model_and_only_once(case):
    (on_first, _), (on_second, finals) = on_kept_ranks(stopped_resumed_and_repeated, case)
    assert on_second <= 3 and BLOCKS <= on_first <= BLOCKS + 3
    fit_deep("one", case, ranks=1)
    exported = load_file("run/model.safetensors")
    assert_same(exported, load_file("one/model.safetensors"), atol=1e-5, rtol=0)
    for weights in finals:
        assert_same({f"net.{name}": one for name, one in weights.items()}, exported, exactly=True)


class Garbage(lightning.Callback):
    """Counts the tensors and storages that only the garbage collector would free, which may take it hours."""

    count = 0

    def on_train_end(self, *_):
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        gc.set_debug(0)
        storages = [one.untyped_storage() if type(one) is torch.Tensor else one for one in gc.garbage]
        self.count += sum(type(one) is torch.UntypedStorage and one.nbytes() >= 2 * WIDTH**2 for one in storages)
        gc.garbage.clear()


def test_neither_a_resume_nor_a_save_leaves_weights_to_the_garbage_collector():
    with pytest.raises(InterruptedError):
        fit_deep("run", "copies", At(3, crash), ranks=1)
    fit_deep("another", "copies", ranks=1)  # Now nothing refers to the crashed run.
    gc.collect()
    gc.disable()
    try:
        fit_deep("run", "copies", garbage := Garbage(), ranks=1)
    finally:
        gc.enable()
    assert garbage.count == 0


def crash_in(run_dir, is_sharded):
    with pytest.raises(InterruptedError):
        fit_deep(run_dir, "copies", At(3, crash), is_sharded=is_sharded)


def resumed_from_one_file():
    crash_in("file", is_sharded=False)
    fit_deep("file", "copies", is_sharded=False)


@pytest.mark.slow
def test_the_copies_that_callbacks_keep_come_back_from_one_file_too():
    on_kept_ranks(resumed_from_one_file)
    fit_deep("one", "copies", ranks=1)
    assert_same(load_file("file/model.safetensors"), load_file("one/model.safetensors"), atol=1e-5, rtol=0)


def snapshot_has_the_gathered_tensors():
    gathered, written = [], []

    class Saving(fulmen.Module):
        def on_save_checkpoint(self, checkpoint):
            gathered.append(checkpoint["state_dict"].get("net.1.1.weight"))

    running = trainer(max_steps=1, plugins=[fulmen.CheckpointWriter()], **flags_for("fsdp"))
    running.callbacks.append(At(0, lambda: running.save_checkpoint("a.ckpt")))
    with mock.patch("torch.save", lambda checkpoint, *_, **__: written.append(checkpoint["state_dict"])):
        running.fit(Saving(forward=classify, net=deep()), loader(batches([2])))
    return [weights["net.1.1.weight"] is gathered[0] for weights in written]


def test_the_writer_makes_no_second_copy_of_what_has_been_gathered():
    assert on_kept_ranks(snapshot_has_the_gathered_tensors) == [[True], []]


def checksums_read(is_sharded):
    def fit(epochs):
        flags = {**QUIET, **flags_for("fsdp"), "sharded_checkpoints": is_sharded, "mirror": Path("copy").resolve()}
        fulmen.fit(classifier(optim=sgd()), loader(batches([2])), run_dir="run", seed=0, max_epochs=epochs, **flags)

    fit(2)
    if not rank():
        newest = Path("run/checkpoints/epoch=1-step=2.ckpt")
        path = newest / "__1_0.distcp" if is_sharded else newest
        content = path.read_bytes()
        weight = load_file("run/model.safetensors")["net.0.weight"][-1].numpy().tobytes()
        assert weight in content
        path.write_bytes(content.replace(weight, bytes(len(weight))))
    with mock.patch.object(zipfile.ZipFile, "testzip", autospec=True, side_effect=zipfile.ZipFile.testzip) as counted:
        fit(3)
    return counted.call_count


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("is_sharded", [False, True])
def test_only_rank_0_verifies_checksums(is_sharded):
    first, second = on_kept_ranks(checksums_read, is_sharded)
    assert first > 0 == second
    fulmen.fit(module := classifier(optim=sgd()), loader(batches([2])), run_dir="one", max_epochs=3, **QUIET)
    assert_same(load_file("run/model.safetensors"), module)


def in_mixed_precision(strategy):
    held, watcher = [], WholeMatrices()

    def forward(self, batch, stage):
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        held.append(watcher.alive())
        return {"loss": loss}

    module = fulmen.Module(forward=forward, net=deep(), optim=sgd())
    with watcher:
        trainer(max_epochs=1, precision="bf16-mixed", **flags_for(strategy)).fit(
            module, loader(batches([4] * 2, rank()))
        )
    assert module.net(torch.ones(2, 4)).dtype == torch.float32
    return held[-1], whole_weights(module)


def test_under_bf16_mixed_no_whole_weight_outlasts_forward_and_the_result_is_ddps():
    held, weights = on_kept_ranks(in_mixed_precision, "fsdp")[0]
    assert held == 0
    assert_same(weights, on_kept_ranks(in_mixed_precision, "ddp")[0][1], atol=1e-6, rtol=0)


class Only16Bits(nn.Module):
    def forward(self, x):
        assert x.dtype == torch.bfloat16
        return x


def with_a_kernel_of_16_bits(strategy):
    net = nn.Sequential(nn.Linear(4, 4), Only16Bits(), deep()[0], nn.Linear(WIDTH, 3))
    net[0].load_state_dict({"weight": torch.eye(4), "bias": torch.zeros(4)})
    module = classifier(net=net, optim=sgd())
    trainer(max_epochs=1, precision="bf16-mixed", **flags_for(strategy)).fit(module, loader(batches([4] * 2, rank())))
    return whole_weights(module)


def test_a_trial_that_fails_inside_a_unit_leaves_no_trace():
    sharded, whole = (on_kept_ranks(with_a_kernel_of_16_bits, strategy)[0] for strategy in ("fsdp", "ddp"))
    assert_same(sharded, whole, atol=1e-6, rtol=0)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 4)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return nn.functional.linear(x.float(), self.gate.weight.float())


def with_a_router():
    def own_sharding(module, mesh):
        for unit in (*module.net, module):
            torch.distributed.fsdp.fully_shard(unit, mesh=mesh["data_parallel"])

    def fit(**keywords):
        module = classifier(net=nn.Sequential(Routed(), Routed()), **keywords)
        trainer(max_epochs=1, precision="bf16-mixed", **flags_for("fsdp")).fit(module, loader(batches([4])))
        return module.global_step

    with pytest.raises(ValueError, match=r"Routed uses gate\.weight with autocast off"):
        fit()
    return fit(parallelize=own_sharding)


def test_a_block_that_wants_32_bits_does_not_get_rounded_weights():
    assert on_kept_ranks(with_a_router) == [1, 1]
