import copy
import pickle
from collections import namedtuple
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import fulmen
from tests.helpers import (
    Rates,
    Rows,
    assert_same,
    batches,
    classifier,
    classify,
    loader,
    mlp,
    sgd,
    train_by_hand,
    trainer,
)


class Subclass(fulmen.Module):
    """Overrides hooks and never calls `super()`."""

    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.optim, self.stages = mlp(), sgd(lr), []
        self.metrics = {"validate": {"acc": MulticlassAccuracy(3)}}

    def forward(self, batch, stage):
        self.stages.append(stage)
        return classify(self, batch, stage)

    def setup(self, stage): ...
    def on_train_start(self): ...
    def on_train_epoch_end(self): ...
    def on_validation_epoch_end(self): ...
    def configure_callbacks(self):
        return lightning.Callback()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = 1


def test_a_subclass_needs_no_super_and_gets_all_four_stages():
    module, data, run = Subclass(0.2), batches([4, 2]), trainer(max_epochs=1, accumulate_grad_batches=2)
    run.fit(module, loader(data), loader(data[:1]))
    assert "val_acc" in run.callback_metrics
    run.save_checkpoint("a.ckpt")
    run.test(module, loader(data[:1]), verbose=False)
    run.predict(module, loader(data[:1]))
    module(data[0])
    assert module.stages == ["fit", "fit", "test", "predict", "predict"]  # A validation leaves no trace in it.
    loaded = Subclass.load_from_checkpoint("a.ckpt")
    assert loaded.optim == sgd(0.2)
    assert_same(loaded.net, train_by_hand(mlp(), [data], lr=0.2))
    assert {"mine", "fulmen"} <= torch.load("a.ckpt").keys()


def test_a_subclass_may_build_its_own_optimizers():
    class Own(fulmen.Module):
        def configure_optimizers(self):
            first, second = (torch.optim.SGD(self.net[index].parameters(), lr=1.0) for index in (0, 2))
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(second, "max", 0.5, 0, threshold=1e9)
            return [
                {"optimizer": first, "lr_scheduler": torch.optim.lr_scheduler.ExponentialLR(first, 0.5)},
                {"optimizer": second, "lr_scheduler": {"scheduler": plateau, "monitor": "train_loss"}},
            ]

    rates = Rates()
    run = trainer(max_epochs=3, accumulate_grad_batches=2, callbacks=[rates])
    run.fit(Own(forward=classify, net=mlp()), loader(batches([4] * 2)))
    assert (rates.seen, run.global_step) == ([[1, 0.5, 0.25], [1, 1, 0.5]], 3)


def test_with_optim_none_nothing_trains_and_windows_count(said, recwarn):
    module, run = (
        classifier(forward=lambda self, batch, stage: {}, optim=None),
        trainer(max_steps=3, accumulate_grad_batches=2),
    )
    run.fit(module, loader(batches([2] * 9)))
    assert (run.global_step, run.fit_loop.batch_idx) == (3, 5)
    assert not said["WARNING"] and not [w for w in recwarn if "optimizer" in str(w.message)]


Pair = namedtuple("Pair", "x y")


@pytest.mark.parametrize("batch", [Pair(torch.ones(2), 1), {"a": ["x", "y"]}, "text", 3])
def test_any_batch_arrives_unchanged(batch):
    def forward(self, given, stage):
        assert type(given) is type(batch)
        return {"loss": self.net[0].bias.sum()}

    module = classifier(forward=forward, optim=sgd(1.0))
    trainer(max_epochs=1).fit(module, loader([batch]))
    assert_same(module.net[0].bias, mlp()[0].bias - 1)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_trains_itself(clone):
    module, data = classifier(optim=sgd(), metrics={"fit": MulticlassAccuracy(3)}), batches([4])
    trainer(max_epochs=1).fit(module, loader(data))
    twin = clone(module)
    trainer(max_epochs=1).fit(twin, loader(data))
    assert_same(module.net, train_by_hand(mlp(), data))
    assert_same(twin.net, train_by_hand(mlp(), data * 2))


def test_hparams_are_plain_and_come_back():
    given = OmegaConf.create({"net": "mlp", "optim": {"lr": 0.1}, "again": "${net}", "folder": Path("a")})
    module, rows = classifier(hparams=given), Rows()
    run = trainer(max_epochs=1, logger=rows)
    run.fit(module, loader(batches([4])))
    run.save_checkpoint("a.ckpt")
    expected = {
        "net": "mlp",
        "optim": {"lr": 0.1},
        "again": "mlp",
        "folder": "a",
        "system.working_dir": str(Path.cwd()),
    }
    loaded = fulmen.Module.load_from_checkpoint("a.ckpt", forward=classify, net=mlp(1))
    assert rows.hyperparameters == torch.load("a.ckpt")["hyper_parameters"] == dict(loaded.hparams) == expected
    assert_same(loaded.net, module.net, exactly=True)


def test_what_callbacks_own_is_not_trained_and_not_needed_for_loading():
    module = classifier(hparams={"seed": np.int64(1)})
    module.callbacks_modules["probe"] = nn.Linear(1, 1)
    run = trainer(max_epochs=1)
    run.fit(module, loader(batches([4])))
    run.save_checkpoint("a.ckpt")
    assert len(run.optimizers[0].param_groups[0]["params"]) == len(list(module.parameters(with_callbacks=False))) == 4
    assert len(list(module.parameters())) == 6
    assert_same(fulmen.Module.load_from_checkpoint("a.ckpt", forward=classify, net=mlp(1)).net, module.net)
    with pytest.raises(ValueError, match=r"weights for net, which this module lacks.*net=\.\.\."):
        fulmen.Module.load_from_checkpoint("a.ckpt", forward=classify)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"optm": {"type": "SGD"}}, "optm: unknown keyword. Did you mean 'optim'"),
        ({"optimizer": {"type": "SGD"}}, "Did you mean 'optim'"),
        ({"microbatch_size": 2}, "Did you mean 'micro_batch_size'"),
        ({"log": 1}, "log: would hide"),
        ({"device": "cpu"}, "device: would hide"),
        ({"heads": [nn.Linear(1, 1)]}, "ModuleList"),
        ({"forward": lambda batch, stage: {}}, r"must take \(self, batch, stage\), but takes \(batch, stage\)"),
        ({"forward": nn.Linear(1, 1)}, r"must take \(self, batch, stage\)"),
        ({"on_nonfinite": "skipp"}, "on_nonfinite: unknown value 'skipp'. Did you mean 'skip'"),
        ({"micro_batch_size": 0}, "micro_batch_size: must be at least 1"),
        ({"metrics": {"val": MulticlassAccuracy(3)}}, "metrics.val: unknown stage. Did you mean 'validate'"),
        ({"metrics": {"test": {"acc": MulticlassAccuracy}}}, "metrics.test.acc: expected a torchmetrics Metric"),
        ({"metrics": {"fit": (MulticlassAccuracy(3), "p", "t")}}, "needs 'p' from forward, which returned: loss"),
    ],
)
def test_bad_keywords_are_refused_before_the_first_update(keywords, message):
    net = mlp()
    with pytest.raises(ValueError, match=message):
        trainer(max_epochs=1).fit(classifier(net=net, **keywords), loader(batches([4])))
    assert_same(net, mlp(), exactly=True)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda loss: loss, "forward returned Tensor. Return a dict"),
        (lambda loss: {"Loss": loss}, "no 'loss' in stage 'fit'.* Is 'Loss' meant"),
        (lambda loss: {"loss": loss.repeat(4)}, r"loss: must be a scalar, but has shape \[4\]"),
        (lambda loss: {"loss": loss.item()}, "loss: expected a scalar tensor, got float"),
        (lambda loss: {"loss": loss.detach()}, "loss: depends on no trainable parameter"),
        (lambda loss: {"loss": {"defualt": loss}}, "loss.defualt: no optimizer has this name. Did you mean 'default'"),
        (lambda loss: {"loss": loss, "num_items": -1}, "num_items: expected one number"),
        (lambda loss: {"loss": loss, "log": {"a": torch.ones(2)}}, "log.a: expected a scalar"),
    ],
)
def test_bad_states_are_refused(state, message):
    module = classifier(forward=lambda self, batch, stage: state(classify(self, batch, stage)["loss"]))
    with pytest.raises(ValueError, match=message):
        trainer(max_epochs=1).fit(module, loader(batches([4])))


def test_a_training_step_of_ones_own_is_refused():
    class Own(fulmen.Module):
        def training_step(self, batch, batch_idx):
            return classify(self, batch, "fit")

    with pytest.raises(ValueError, match=r"Own\.training_step trains nothing"):
        trainer(max_steps=5).fit(Own(net=mlp()), loader(batches([4])))


class TestCompile:
    @pytest.fixture(autouse=True)
    def graphs(self):
        torch.compiler.reset()
        return []

    @pytest.mark.parametrize("build", [lambda: classifier(optim=sgd()), Subclass])
    def test_one_graph_with_accumulation(self, build, graphs):
        module, data = build(), batches([4] * 4)
        module.stages = type("Sink", (), {"append": lambda *_: None})()
        module.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        trainer(max_epochs=1, accumulate_grad_batches=2).fit(module, loader(data))
        assert len(graphs) == 1
        assert_same(module.net, train_by_hand(mlp(), [data[:2], data[2:]]))

    def test_a_pickled_copy_is_compiled_for_itself(self):
        def forward(self, batch, stage):
            return {"compiled": torch.compiler.is_compiling(), "out": self.net(batch)}

        module = classifier()
        module.compile(backend="eager")
        twin = pickle.loads(pickle.dumps(module))
        nn.init.zeros_(twin.net[2].weight)
        assert_same(twin(batches([1])[0])["preds"][0], twin.net[2].bias)
        module = classifier(forward=forward)
        module.compile(backend="eager")
        assert copy.deepcopy(module)(torch.ones(1, 4))["compiled"]

    @pytest.mark.parametrize("compiled_first", [True, False])
    def test_checkpoints_load_across_a_compiled_child(self, compiled_first):
        def build(compiled):
            return classifier(net=torch.compile(mlp(), backend="eager") if compiled else mlp(), optim=sgd())

        data, run, second = batches([4]), trainer(max_epochs=1), build(not compiled_first)
        run.fit(build(compiled_first), loader(data))
        run.save_checkpoint("a.ckpt")
        trainer(max_epochs=2).fit(second, loader(data), ckpt_path="a.ckpt")
        assert_same(list(second.parameters()), list(train_by_hand(mlp(), data * 2).parameters()))
        assert "net.0.weight" in torch.load("a.ckpt")["state_dict"]


def test_backward_and_transfer_hooks_are_called_and_change_no_bit():
    class Listening(lightning.Callback):
        def on_after_backward(self, *_):
            heard.append("backward")

    class Data(fulmen.DataModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            heard.append("transfer")
            return batch

    heard, modules = [], [classifier(), classifier()]
    for module, kind, callbacks in zip(modules, (Data, fulmen.DataModule), ([Listening()], []), strict=True):
        data = kind(torch.utils.data.TensorDataset(*batches([10])[0]), batch_size=3, seed=0)
        trainer(max_epochs=1, accumulate_grad_batches=3, callbacks=callbacks).fit(module, data)
    assert heard == ["transfer", "backward"] * 4
    assert_same(*modules, exactly=True)


def test_what_a_half_finished_port_leaves_behind_is_named():
    class Ported(fulmen.Module):
        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    class Manual(fulmen.Module):
        def training_step(self, batch):
            self.manual_backward(batch)

    data = loader(batches([4]))
    assert "validation_step is overridden" in str(fulmen.check(Ported(forward=classify, net=mlp()), data))
    with pytest.raises(ValueError, match="does its own backward"):
        trainer().fit(Manual(net=mlp()), data)
