"""`global_batch_size` against plain PyTorch, and what it refuses or warns of."""

import weakref

import lightning
import pytest
import torch
import torch.nn.functional as F
from loguru import logger
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.utils.data import SequentialSampler, TensorDataset

import fulmen
from tests.helpers import (
    Plain,
    Stream,
    assert_same,
    batches,
    classifier,
    classify,
    is_a_trial,
    mlp,
    sgd,
    train_by_hand,
    trainer,
)
from tests.processes import flags_for, on_kept_ranks, on_ranks, whole_weights
from tests.run.stops import FLAGS

((X, Y),) = batches([50])
ROWS = list(zip(X, Y, strict=True))
SIZES = {"batch_size": 4, "global_batch_size": 20, "shuffle": False}
UPDATES = list(zip(X.split(20), Y.split(20), strict=True))


def lane(number):
    return [row for index, row in enumerate(ROWS) if index // 4 % 5 == number]


SOURCES = {
    "indexed": lambda: {"train": TensorDataset(X, Y)},
    "workers": lambda: {"train": TensorDataset(X, Y), "num_workers": 1},
    "sampler": lambda: {"train": ROWS, "sampler": SequentialSampler(ROWS)},
    "stream": lambda: {"train": Stream(ROWS)},
    "mixture": lambda: {"train": fulmen.Mixture({"all": ROWS}, weights={"all": 1})},
    "shards": lambda: {"train": fulmen.Shards(range(5), lane)},
}


def data(**options):
    return fulmen.DataModule(**{"train": TensorDataset(X, Y), **SIZES, **options})


def train(flags, sources=SOURCES):
    found = []
    for source in sources:
        module = classifier(optim=sgd())
        running = trainer(max_epochs=2, **(flags_for(flags) if isinstance(flags, str) else flags))
        running.fit(module, data(**SOURCES[source](), val=TensorDataset(X[:23], Y[:23]), eval_batch_size=3))
        found.append((whole_weights(module), running.global_step, running.callback_metrics["val_loss"].item()))
    return found


def assert_one_large_batch(found):
    net = train_by_hand(mlp(), UPDATES * 2)
    for weights, steps, val_loss in found:
        assert_same({name.removeprefix("net."): value for name, value in weights.items()}, net)
        assert (steps, val_loss) == (6, pytest.approx(F.cross_entropy(net(X[:23]), Y[:23]).item(), rel=1e-6))


@pytest.mark.parametrize("deterministic", [False, True])
def test_an_update_is_one_large_batch(deterministic, said):
    assert_one_large_batch(train({"deterministic": deterministic}))
    assert not said["WARNING"]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("ranks", "flags"), [(2, "ddp"), (2, "fsdp"), (3, {"devices": 3, "deterministic": True})])
def test_also_on_ranks_among_which_the_passes_do_not_divide(ranks, flags):
    sources = [name for name in SOURCES if name != "workers"]
    assert_one_large_batch(on_kept_ranks(train, flags, sources, ranks=ranks)[-1])


def with_batch_norm(ranks, deterministic):
    module = classifier(net=nn.Sequential(nn.BatchNorm1d(4), mlp()), optim=sgd())
    trainer(max_epochs=1, devices=ranks, deterministic=deterministic).fit(module, data(global_batch_size=8))
    return module.net


@pytest.mark.parametrize(("ranks", "deterministic"), [(1, False), (3, False), (3, True)])
def test_batch_norm_sees_one_pass_and_keeps_the_first_ones_statistics(ranks, deterministic):
    net = nn.Sequential(nn.BatchNorm1d(4), mlp())
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for x, y in zip(X.split(8), Y.split(8), strict=True):
        optimizer.zero_grad()
        logits, *others = (net(x[:4]), *x[4:].split(4)) if len(x) > 4 else (net(x),)
        spare = {name: buffer.clone() for name, buffer in net.named_buffers()}
        F.cross_entropy(torch.cat([logits, *(torch.func.functional_call(net, spare, o) for o in others)]), y).backward()
        optimizer.step()
    for found in on_kept_ranks(with_batch_norm, ranks, deterministic, ranks=ranks):
        assert_same(found, net)


def test_passes_draw_apart_and_by_the_runs_seed():
    def draws(seed):
        def forward(self, batch, stage):
            seen.extend([] if is_a_trial(self) else [torch.rand(()).item()])
            return classify(self, batch, stage)

        seen = []
        fulmen.fit(classifier(forward=forward), data(seed=5), run_dir=f"{seed}", seed=seed, max_epochs=2, **FLAGS)
        return seen

    assert len({*draws(0), *draws(1)}) == 2 * 2 * 13


def test_callbacks_get_the_passes_joined():
    class Watch(lightning.Callback):
        def on_train_batch_end(self, trainer, module, state, batch, index):
            seen.append((index, batch[0], state["target"], state["loss"]))

    seen = []
    trainer(max_epochs=1, callbacks=Watch()).fit(classifier(optim=sgd(0.0)), data())
    assert_same(seen, [(n, x, y, F.cross_entropy(mlp()(x), y).detach()) for n, (x, y) in enumerate(UPDATES)])
    assert_same(next(iter(data().train_dataloader())), list(UPDATES[0]))


def test_states_that_nobody_reads_are_not_kept():
    def forward(self, batch, stage):
        alive.append(sum(one() is not None for one in references))
        large = torch.zeros(len(batch[0]), 9)
        references.append(weakref.ref(large))
        return classify(self, batch, stage) | {"large": large}

    alive, references = [], []
    fulmen.fit(classifier(forward=forward), data(val=ROWS), run_dir="run", max_epochs=1, **FLAGS)
    assert max(alive) <= 1


def test_a_hook_that_changes_the_joined_batch_is_followed_and_named(said):
    class Double(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            batch[0].mul_(2)

    module = classifier(optim=sgd())
    trainer(max_epochs=1, callbacks=Double()).fit(module, data())
    assert_same(module.net, train_by_hand(mlp(), [(2 * x, y) for x, y in UPDATES]))
    assert len(said["WARNING"]) == 1 and "changes the batch" in said["WARNING"][0]


def test_changes_to_numbers_and_to_padded_rows_reach_forward():
    class Change(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            batch["noise"] = 3.0
            for row in batch["rows"]:
                row[0] = -1

    def forward(self, batch, stage):
        seen.extend([] if is_a_trial(self) else [(batch["noise"], batch["rows"][:, 0].tolist())])
        return {"loss": self.net(X).mean()}

    def collate(samples):
        return {"noise": 0.0, "rows": torch.zeros(4, 1 + samples[0])}

    seen, given = [], data(train=range(20), collate_fn=collate)
    trainer(max_epochs=1, callbacks=Change()).fit(classifier(forward=forward), given)
    assert seen == [(3.0, [-1] * 4)] * 5


def test_a_layer_that_initialises_itself_from_data_is_refused():
    class ActNorm(nn.Linear):
        def forward(self, x):
            if not self.is_ready:
                self.bias.data.copy_(-x.mean(0))
                self.is_ready.fill_(True)
            return super().forward(x)

    (first := ActNorm(4, 4)).register_buffer("is_ready", torch.tensor(False))
    with pytest.raises(ValueError, match=r"forward changes 'net\.0\.bias'"):
        trainer(max_epochs=1).fit(classifier(net=nn.Sequential(first, mlp())), data())


def logged_by_a_hook():
    class Log(lightning.Callback):
        def on_validation_batch_end(self, trainer, module, state, batch, index):
            module.log("labels", batch[1].float().mean(), sync_dist=True)

    running = trainer(max_epochs=1, devices=3, callbacks=Log())
    running.fit(classifier(), data(val=ROWS[:23]))
    return running.callback_metrics["labels"].item()


def test_what_a_hook_logs_leaves_fillers_out():
    assert on_kept_ranks(logged_by_a_hook, ranks=3)[0] == pytest.approx(Y[:23].float().mean().item())


def test_graphs_work_with_check_and_a_knn():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import global_mean_pool

    def forward(self, batch, stage):
        logits = self.net(global_mean_pool(batch.x, batch.batch))
        return {"loss": F.cross_entropy(logits, batch.y), "logits": logits}

    graphs = [Data(x=x.expand(2, 4), y=y[None]) for x, y in ROWS]
    module = classifier(forward=forward, net=nn.Sequential(nn.BatchNorm1d(4), mlp()))
    given = data(train=graphs, val=graphs, collate_fn=Batch.from_data_list)
    assert fulmen.check(module, given).ok and str(given) == "DataModule(train: 50; val: 50)"
    running = trainer(max_epochs=1, callbacks=fulmen.callbacks.OnlineKNN("knn", "logits", "y", 50, 1))
    running.fit(module, given)
    assert running.callback_metrics["val_knn_acc"] > 0.3


def test_a_buffer_that_misses_passes_is_refused_and_a_cache_is_left_alone():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 0
            self.register_buffer("table", torch.zeros(0), persistent=False)

        def forward(self, length):
            if length > self.length:
                self.length, self.table = length, torch.zeros(length)
            return self.table[length - 1]

    def forward(self, batch, stage):
        self.centre.add_(batch[0].mean(0) + self.cached(1 + int(batch[1].sum())))
        return classify(self, batch, stage)

    module = classifier(forward=forward, cached=Cached())
    module.register_buffer("centre", torch.zeros(4))
    with pytest.raises(ValueError, match="forward changes 'centre', and would"):
        trainer(max_epochs=1).fit(module, data())


def test_a_global_loss_spans_the_update_and_as_many_samples_in_validation():
    def spread(logits, y):
        return F.cross_entropy(logits - logits.mean(0), y)

    def forward(self, batch, stage):
        return {"loss": fulmen.GlobalLoss(spread, self.net(batch[0]), batch[1])}

    module, running, net = classifier(forward=forward, optim=sgd()), trainer(max_epochs=1, deterministic=True), mlp()
    running.fit(module, data(val=ROWS))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for x, y in UPDATES:
        optimizer.zero_grad()
        spread(net(x), y).backward()
        optimizer.step()
    assert_same(module.net, net)
    expected = sum(len(y) * spread(net(x), y).item() for x, y in UPDATES) / 50
    assert running.callback_metrics["val_loss"].item() == pytest.approx(expected, rel=1e-6)


def test_a_slow_optimizer_steps_on_several_updates_batches():
    module, running = classifier(optim=sgd(frequency=2)), trainer(max_epochs=1, deterministic=True)
    running.fit(module, data())
    assert_same(module.net, train_by_hand(mlp(), [UPDATES[:2], UPDATES[2]]))
    assert running.global_step == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 8}, "8 does not divide global_batch_size=20.*such as 5"),
        ({"batch_size": 40}, "40 does not divide.*such as 20"),
        ({"batch_size": "auto"}, "depend on the device.*micro_batch_size"),
        ({"batch_size": None}, "cannot go with batch_size=None"),
        ({"batch_sampler": [[0, 1]]}, "cannot go with a batch_sampler"),
        ({"global_batch_size": 0}, "global_batch_size"),
    ],
)
def test_sizes_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        data(**options)


@pytest.mark.parametrize(
    ("build", "given", "flags", "message"),
    [
        (classifier, data, {"accumulate_grad_batches": 2}, "accumulate_grad_batches: global_batch_size"),
        (classifier, lambda: data().train_dataloader(), {}, "the DataModule itself"),
        (Plain, data, {}, "only fulmen's loop"),
        (lambda: classifier(optim={"optimizer": "LBFGS", "frequency": 2}), data, {}, "frequency: with global_batch"),
    ],
)
def test_what_cannot_go_with_it_is_refused_before_a_step(build, given, flags, message):
    module = build()
    with pytest.raises(ValueError, match=message):
        trainer(max_epochs=1, **flags).fit(module, given())
    assert_same(module.net, mlp(), exactly=True)


def complaints_on_two_ranks():
    def gathering(self, batch, stage):
        self.all_gather(batch[1])
        return classify(self, batch, stage)

    def complaints(module, sizes, **flags):
        heard = []
        sink = logger.add(lambda message: heard.append(message.record["message"]), level="WARNING")
        try:
            trainer(max_steps=1, deterministic=True, **{"devices": 2, **flags}).fit(module, data(**sizes))
        except ValueError as error:
            heard.append(str(error))
        logger.remove(sink)
        return heard

    hooked = lightning.pytorch.strategies.DDPStrategy(ddp_comm_hook=fp16_compress_hook)
    found = {
        "healthy": complaints(classifier(), {}),
        "hook would never run": complaints(classifier(), {}, strategy=hooked),
        "FSDP2 adds": complaints(classifier(), {}, **flags_for("fsdp")),
        "have [3, 2] passes": complaints(classifier(forward=gathering), {}),
        "only one of each rank's 2 passes": complaints(classifier(forward=gathering), {"global_batch_size": 16}),
    }
    torch.set_num_threads(1 + torch.distributed.get_rank())
    return found | {"thread count: 1 and 2": complaints(classifier(), {})}


def test_what_would_break_the_bits_on_two_ranks_is_said_once():
    found = on_ranks(complaints_on_two_ranks)[0]
    assert found.pop("healthy") == []
    for expected, heard in found.items():
        assert len(heard) == 1 and expected in heard[0], heard


def test_sync_batch_norm_and_a_split_by_auto_are_named(said):
    def forward(self, batch, stage):
        if len(batch[0]) > 2:
            raise torch.OutOfMemoryError
        return classify(self, batch, stage)

    trainer(max_epochs=1, deterministic=True).fit(classifier(norm=nn.SyncBatchNorm(4, affine=False)), data())
    module = classifier(forward=forward, micro_batch_size="auto", optim=sgd())
    trainer(max_epochs=1, deterministic=True).fit(module, data())
    assert_same(module.net, train_by_hand(mlp(), UPDATES))
    assert ["SyncBatchNorm" in said["WARNING"][0], "'auto' has split" in said["WARNING"][1]] == [True, True]
    assert len(said["WARNING"]) == 2


def fit_for(epochs, ranks=1, **sizes):
    heard = []
    sink = logger.add(lambda message: heard.append(message.record["message"]), level="WARNING")
    options = {"run_dir": "run", "max_epochs": epochs, "devices": ranks, "deterministic": True}
    fulmen.fit(classifier(optim=sgd()), data(**sizes), on_change="warn", **options, **FLAGS)
    logger.remove(sink)
    return heard


def test_other_ranks_are_no_change_but_other_threads_and_sizes_are():
    assert fit_for(1) == on_kept_ranks(fit_for, 2, 2)[0] == fit_for(2) == fit_for(3) == []
    torch.set_num_threads(2)
    try:
        (heard,) = fit_for(4)
    finally:
        torch.set_num_threads(1)
    assert "thread count: 1 and 2" in heard and "OMP_NUM_THREADS" in heard
    assert "global_batch_size was 20 and is now 8" in fit_for(5, global_batch_size=8)[0]


def test_shards_lose_no_sample_when_the_passes_change(said):
    def forward(self, batch, stage):
        if self.global_step == 1 and not self.may_go_on:
            raise InterruptedError
        seen.extend(batch[0][:, 0].tolist() if self.trainer.current_epoch == 0 and not is_a_trial(self) else [])
        return classify(self, batch, stage)

    def fit(size, may_go_on):
        module, given = classifier(forward=forward, optim=sgd(), may_go_on=may_go_on), SOURCES["shards"]()
        fulmen.fit(
            module,
            data(**given, global_batch_size=size),
            run_dir="run",
            max_epochs=1,
            save_every=1,
            on_change="warn",
            **FLAGS,
        )

    seen = []
    with pytest.raises(InterruptedError):
        fit(20, False)
    fit(12, True)
    assert sorted(seen) == sorted(X[:, 0].tolist())
    assert any("began with 5 lanes, and now has 3 passes" in text for text in said["WARNING"])


def test_a_count_beside_batchnorm_in_micro_batches_of_two_is_not_refused():
    def forward(self, batch, stage):
        self.count += 1
        return {**classify(self, batch, stage), "num_items": len(batch[0])}

    module = classifier(forward=forward, net=nn.Sequential(nn.BatchNorm1d(4), mlp()), micro_batch_size=2)
    module.register_buffer("count", torch.zeros(()))
    trainer(max_steps=1).fit(module, data())
    assert module.count > 0
