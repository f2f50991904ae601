"""What only a real device can show. `make gpu` runs these."""

import copy
import warnings
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import load_file
from torch import nn

import fulmen
from tests.device.moving import TESTS, run_with
from tests.helpers import assert_same, batches, classifier, loader, mlp, sgd, train_by_hand, trainer
from tests.processes import on_ranks, rank
from tests.run.stops import Augmented, fit_in

pytestmark = pytest.mark.gpu


def on_gpu(**flags):
    return trainer(accelerator="cuda", devices=1, **flags)


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("16-mixed", 1e-3), ("bf16-mixed", 1e-2)])
def test_two_optimizers_with_accumulation(precision, tolerance):
    module, data = classifier(optim={"first": sgd(modules="net.0"), "rest": sgd()}), batches([8, 24] * 3)
    on_gpu(max_epochs=1, accumulate_grad_batches=2, precision=precision).fit(module, loader(data))
    assert_same(module.net, train_by_hand(mlp(), [data[:2], data[2:4], data[4:]]), atol=tolerance, rtol=0)


@pytest.mark.parametrize("group", TESTS)
def test_the_tests_of_placement(group):
    """Callbacks, algorithms, passes, data and runs, against the same oracles as on the CPU."""
    assert " passed" in run_with("cuda", TESTS[group])


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x[None])[0][0]


def test_cudnns_dropout_is_the_same_after_validating_and_after_a_resume():
    def trained(run_dir, stops, val):
        for steps in stops:
            torch.manual_seed(0)
            module = classifier(net=Recurrent(4, 3, num_layers=2, dropout=0.5), optim=sgd())
            data = fulmen.DataModule(Augmented(16), val, batch_size=4)
            fulmen.fit(module, data, run_dir=run_dir, max_steps=steps, devices=1, deterministic=True)
        return module.net

    whole = trained("whole", [10], None)
    assert_same(trained("watched", [10], Augmented(4, 1)), whole, exactly=True)
    assert_same(trained("resumed", [6, 10], None), whole, exactly=True)


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 2**16), nn.Tanh(), nn.Linear(2**16, 3))


def test_a_real_out_of_memory_is_survived(said):
    module, data = classifier(net=wide(), optim=sgd(1e-4), micro_batch_size="auto"), batches([16, 4096])
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
    try:
        on_gpu(max_epochs=1, accumulate_grad_batches=2).fit(module, loader(data))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Memory ran out" in said["INFO"][-1]
    assert_same(module.net, train_by_hand(wide(), [data], lr=1e-4), atol=1e-5, rtol=1e-4)


class Save(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        trainer.save_checkpoint("a.ckpt")
        self.extra, self.device_after = torch.cuda.max_memory_allocated() - before, module.net[0].weight.device.type


def test_saving_takes_no_device_memory_and_the_file_has_only_cpu_tensors():
    module, save, places = classifier(net=wide()), Save(), set()
    module.twin = nn.Linear(4, 2**16, bias=False)
    module.twin.weight = module.net[0].weight
    on_gpu(max_epochs=1, callbacks=[save]).fit(module, loader(batches([4])))
    weights = torch.load("a.ckpt", map_location=lambda storage, place: places.add(place) or storage)["state_dict"]
    assert (places, save.device_after) == ({"cpu"}, "cuda")
    assert save.extra < 2**14
    assert weights["twin.weight"].data_ptr() == weights["net.0.weight"].data_ptr()


class Waits(lightning.Callback):
    """Counts the waits for the device in batches 8 to 15, by torch's own detector."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("warn" if 8 <= batch_idx < 16 else "default")

    def on_train_batch_end(self, *_):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("precision", "policy", "expected"),
    [("bf16-mixed", "skip", 4), ("16-mixed", "skip", 4), ("bf16-mixed", "ignore", 0)],
)
def test_at_most_one_wait_per_update(precision, policy, expected):
    probe = fulmen.callbacks.OnlineProbe("probe", "preds", "target", nn.Linear(3, 3))
    module = classifier(optim={"first": {"modules": "net.0"}, "rest": {}}, on_nonfinite=policy)
    run = on_gpu(
        max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=1.0, precision=precision, callbacks=[probe, Waits()]
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.fit(module, loader(batches([8] * 20)))
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == expected


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_run_with_callbacks_resumes_exactly(precision):
    def data():
        return [fulmen.DataModule(Augmented(18), Augmented(5, 1), batch_size=4)]

    def callbacks():
        torch.manual_seed(0)
        probe = fulmen.callbacks.OnlineProbe("probe", "preds", "target", nn.Sequential(nn.Dropout(), nn.Linear(3, 3)))
        return [probe, fulmen.callbacks.OnlineKNN("knn", "preds", "target", k=3), fulmen.callbacks.EMA("net")]

    options = {"accelerator": "cuda", "devices": 1, "precision": precision, "max_epochs": 2, "save_every": 1}
    whole, _ = fit_in("run", data, callbacks=callbacks(), keep_last=None, **options)
    for path in sorted(Path("run/checkpoints").iterdir())[3:]:
        path.unlink()
    assert_same(fit_in("run", data, callbacks=callbacks(), **options)[0], whole, exactly=True)


def busy_then_accumulating():
    """Its backward keeps the device busy for so long that an all-reduce which does not wait would overtake it."""

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            torch.cuda._sleep(10**9)
            return gradient

    def forward(self, batch, stage):
        return {"loss": nn.functional.cross_entropy(Slow.apply(self.net(batch[0])), batch[1])}

    module = classifier(forward=forward, optim=sgd(), micro_batch_size="auto")
    flags = {"accelerator": "cuda", "devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
    trainer(max_epochs=1, accumulate_grad_batches=2, **flags).fit(module, loader(batches([8] * 6, rank())))
    return module.net.state_dict()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_ddps_all_reduce_waits_for_accumulated_gradients():
    first, second = batches([8] * 6, 0), batches([8] * 6, 1)
    expected = train_by_hand(mlp(), [first[at : at + 2] + second[at : at + 2] for at in (0, 2, 4)])
    assert_same(on_ranks(busy_then_accumulating)[0], expected, atol=1e-5, rtol=0)


def sparse_over_nccl():
    module = classifier(net=nn.Embedding(4, 3, sparse=True), optim=sgd())
    with pytest.raises(ValueError, match="NCCL cannot average sparse"):
        trainer(accelerator="cuda", devices=1, strategy="ddp", max_epochs=1).fit(module, loader(batches([2])))


def test_sparse_gradients_are_refused_over_nccl():
    on_ranks(sparse_over_nccl, ranks=1)


def from_meta(strategy):
    with torch.device("meta"):
        net = wide()
    flags = {"strategy": ModelParallelStrategy(1, 1), "sharded_checkpoints": True} if strategy == "fsdp" else {}
    for epochs in (1, 2):
        module, callbacks = classifier(net=copy.deepcopy(net), optim=sgd(1e-4)), [fulmen.callbacks.Rollback(1)]
        options = {"seed": 0, "max_epochs": epochs, "precision": "bf16-mixed", "devices": 1, "callbacks": callbacks}
        fulmen.fit(module, loader(batches([8] * 3)), run_dir=strategy, **options, **flags)
    return load_file(f"{strategy}/model.safetensors")


def test_a_model_from_meta_trains_and_resumes_in_shards_as_it_does_whole():
    assert_same(on_ranks(from_meta, "fsdp", ranks=1)[0], from_meta("whole"), atol=1e-5, rtol=0)


def test_a_data_set_and_a_network_may_be_on_the_device_already():
    def forward(self, batch, stage):
        return {"loss": nn.functional.cross_entropy(self.net(batch[0]) * self.scale, batch[1])}

    module = fulmen.Module(forward=forward, net=mlp().cuda(), scale=torch.ones(3), optim=sgd())
    data = torch.utils.data.TensorDataset(*(one.cuda() for one in batches([8])[0]))
    on_gpu(max_epochs=1).fit(module, fulmen.DataModule(data, batch_size=8))
    assert_same(module.net, train_by_hand(mlp(), batches([8])), atol=1e-5, rtol=0)


def test_cuda_graphs_train_whole_batches_and_are_refused_for_split_ones():
    (module := classifier(optim=sgd())).compile(mode="reduce-overhead")
    with pytest.raises(ValueError, match="CUDA graphs"):
        on_gpu(max_epochs=1, accumulate_grad_batches=2).fit(module, loader(batches([8] * 4)))
    on_gpu(max_epochs=1).fit(module, loader(batches([8] * 4)))
    assert_same(module.net, train_by_hand(mlp(), batches([8] * 4)), atol=1e-4, rtol=0)
