"""`explain` runs an update again, to the bit, and changes nothing."""

import copy
import itertools
import math
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import fulmen
from fulmen.callbacks import EMA
from tests.diagnosis.jobs import BAD, KINDS, Plain, by_hand, fit, in_order, network, own, table
from tests.diagnosis.test_planted import shards
from tests.helpers import assert_same, fp16, sgd, slow
from tests.processes import flags_for, on_kept_ranks
from tests.run.stops import Augmented, noisy_module
from tests.run.sweeps import contents


@pytest.mark.parametrize("kind", KINDS)
def test_the_report_has_what_a_plain_loop_finds(kind, capsys):
    data, net = table(label=1), network()
    fit(KINDS[kind](), in_order(data), max_epochs=4, keep_last=1)
    report = fulmen.explain(KINDS[kind](), in_order(data), run_dir="run", step=14)
    loss, norm = next(itertools.islice(by_hand(net, data, 8, epochs=4), 14, None))
    losses = F.cross_entropy(net(data.tensors[0][16:24]), data.tensors[1][16:24], reduction="none")
    assert report.samples == pytest.approx(dict(zip(range(16, 24), losses.tolist(), strict=True)), rel=1e-4)
    assert (report.loss, report.grad_norm) == pytest.approx((loss, norm), rel=1e-5)
    shares = {f"net.{at}": sum(one.grad.square().sum() for one in net[at].parameters()) / norm**2 for at in (1, 3)}
    assert report.layer == max(shares, key=shares.get) and f"{shares[report.layer]:.0%}" in report.summary
    assert (next(iter(report.samples)), report.cause, report.is_exact) == (BAD, None, True)
    assert str(report) in capsys.readouterr().out


def noisy():
    data = fulmen.DataModule(Augmented(40), Augmented(8, 1), batch_size=4)
    torch.manual_seed(0)
    return noisy_module(), data


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("step", [0, 3, 7, 14])
def test_any_step_of_a_run_with_everything_random_is_exact(step):
    fit(*noisy(), max_epochs=3, accumulate_grad_batches=2, callbacks=[EMA("net")])
    assert fulmen.explain(*noisy(), run_dir="run", step=step, callbacks=[EMA("net")]).is_exact


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", ["module", "plain"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_it_changes_neither_the_folder_nor_the_module(kind, precision):
    module, data = KINDS[kind](network(nn.BatchNorm1d(16))), in_order(table())
    callbacks = [EMA("net"), lightning.pytorch.callbacks.ModelCheckpoint("theirs", every_n_train_steps=1)]
    fit(module, data, max_epochs=3, callbacks=callbacks, precision=precision, keep_last=None)
    module.float().eval()
    before = contents(Path()), copy.deepcopy(module.state_dict()), module.trainer, torch.get_rng_state()
    assert fulmen.explain(module, data, run_dir="run", step=9, callbacks=callbacks).is_exact
    assert contents(Path()) == before[0] and module.trainer is before[2] and not module.net.training
    assert_same(module, before[1], exactly=True)
    assert torch.equal(torch.get_rng_state(), before[3]) and module.global_step == 18


def test_a_module_that_was_explained_trains_as_a_new_one():
    first, second = own(), own()
    fit(first, in_order(table()), max_epochs=2)
    fulmen.explain(second, data := in_order(table()), run_dir="run", step=9)
    fit(second, data, "second", max_epochs=2)
    assert_same(second, first, exactly=True)


def test_without_the_initial_weights_the_error_names_the_earliest_step():
    fit(module := own(), in_order(table()), max_epochs=4)
    for other in (module, own(nn.Sequential(*network()[:-1], nn.Linear(16, 3)))):
        with pytest.raises(
            ValueError, match=r"no checkpoint before step 5.* earliest step that can be explained is 18"
        ):
            fulmen.explain(other, in_order(table()), run_dir="run", step=5)
    assert fulmen.explain(module, in_order(table()), run_dir="run", step=18).is_exact


def test_a_run_that_failed_before_its_first_save_is_known_by_its_first_update():
    with pytest.raises(IndexError):
        fit(own(), in_order(table(label=7)))
    with pytest.raises(ValueError, match="does not have the weights that the run began with"):
        fulmen.explain(own(nn.Sequential(*network()[:-1], nn.Linear(16, 3))), in_order(table()), run_dir="run", step=1)
    assert fulmen.explain(own(), in_order(table(label=7)), run_dir="run", step=1).is_exact


def test_other_data_is_said_to_be_another_update():
    fit(own(), in_order(table()))
    report = fulmen.explain(own(), in_order(table(label=1)), run_dir="run", step=2)
    assert not report.is_exact and "this report is not about its update" in str(report.remark)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 6}, "last update is at step 5"),
        ({"step": 4, "limit_train_batches": 2}, "has ended before step 4"),
        ({"step": -1}, "step: "),
        ({"step": 1, "run_dir": "nowhere"}, "nowhere is no run"),
        ({"step": 1, "max_epoch": 3}, "max_epoch: unknown option"),
    ],
)
def test_bad_arguments_are_named(options, message):
    fit(own(), in_order(table()))
    with pytest.raises(ValueError, match=message):
        fulmen.explain(own(), in_order(table()), **{"run_dir": "run", **options})


@pytest.mark.parametrize("step", [2, 0])
def test_a_nan_from_other_data_is_not_exact(step):
    fit(own(), in_order(table(value=math.nan, at=8 * step + 5)))
    report = fulmen.explain(own(), in_order(table(value=math.nan, at=8 * step + 1)), run_dir="run", step=step)
    assert not report.is_exact and "not about its update" in report.remark


def test_hooks_find_a_log_dir_and_a_saver_and_frozen_layers_keep_their_mode():
    class Writing(Plain):
        def __init__(self):
            super().__init__(network(nn.Dropout(0.5).eval(), nn.Dropout(0.1)))

        def on_train_epoch_start(self):
            Path(self.trainer.log_dir).mkdir(exist_ok=True)
            Path(self.trainer.log_dir, "best.txt").write_text(self.trainer.checkpoint_callback.best_model_path)

    fit(module := Writing(), in_order(table()), max_epochs=2)
    before = contents(Path())
    assert fulmen.explain(module.eval(), in_order(table()), run_dir="run", step=9).is_exact
    assert contents(Path()) == before


def test_a_branch_is_explained_from_its_parents_checkpoint():
    fit(own(), in_order(table()))
    fit(own(optim=sgd(0.03)), in_order(table()), "branch", branch_from="run", max_epochs=2)
    assert fulmen.explain(own(optim=sgd(0.03)), in_order(table()), run_dir="branch", step=9).is_exact
    with pytest.raises(ValueError, match="Explain it in that run"):
        fulmen.explain(own(), in_order(table()), run_dir="branch", step=3)


def test_a_run_without_its_frozen_weights_is_explained():
    def module():
        net = network()
        net[1].requires_grad_(False)
        return own(net)

    fit(module(), in_order(table()), max_epochs=2, save_frozen=False)
    assert fulmen.explain(module(), in_order(table()), run_dir="run", step=9).is_exact


def test_an_overflow_of_the_loss_scale_is_called_that():
    run = fit(own(), in_order(table()), plugins=fp16(init_scale=2.0**24))
    assert run.updates.skipped[0] and run.incidents == []
    report = fulmen.explain(own(), in_order(table()), run_dir="run", step=0, plugins=fp16(init_scale=2.0**24))
    assert report.is_exact and report.cause == "backward" and "only because the loss is scaled" in report.summary


def test_a_bad_optimizer_state_is_named():
    class Spoiling(Plain):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def on_train_batch_end(self, *_):
            if self.global_step == 2:
                self.trainer.optimizers[0].state[self.net[1].weight]["exp_avg"][0] = math.nan

    fit(Spoiling(), in_order(table()), max_steps=4)
    before, after = (fulmen.explain(Spoiling(), in_order(table()), run_dir="run", step=step) for step in (2, 3))
    assert "optimizer's state was already not finite before this update, for net.1.weight" in before.summary
    assert after.blamed == [] and "No sample is to blame. The weights were already not finite" in after.summary


DATA = {
    "passes": lambda: in_order(table(label=1), shuffle=True, batch_size=2, global_batch_size=8),
    "ours": lambda: in_order(table(label=1), shuffle=True, batch_size=2),
    "plain": lambda: DataLoader(table(label=1), 2, shuffle=True),
    "shards": lambda: in_order(shards(table(label=1)), shuffle=True, batch_size=2),
}


def on_two_ranks(strategy, name, options):
    flags = {**flags_for(strategy), "use_distributed_sampler": True}
    fit(own(network(nn.Dropout(0.3))), DATA[name](), max_epochs=3, **flags, **options)


@pytest.mark.parametrize(
    ("strategy", "name", "options"),
    [
        ("ddp", "passes", {"deterministic": True}),
        ("ddp", "plain", {"accumulate_grad_batches": 2}),
        slow("ddp", "ours", {"accumulate_grad_batches": 2}),
        slow("ddp", "shards", {"accumulate_grad_batches": 2}),
        slow("fsdp", "ours", {"accumulate_grad_batches": 2, "sharded_checkpoints": True}),
    ],
)
def test_a_run_of_two_ranks_is_explained_in_one_process(strategy, name, options):
    on_kept_ranks(on_two_ranks, strategy, name, options)
    updates = fulmen.Run("run").updates
    for step in (2, 7, 15):
        report = fulmen.explain(own(network(nn.Dropout(0.3))), DATA[name](), run_dir="run", step=step)
        assert (report.loss, report.grad_norm) == pytest.approx((updates.loss[step], updates.grad_norm[step]), rel=1e-4)
        assert len(report.samples) == 8 and (report.is_exact or name != "passes")
