"""`Run.updates`, the logged gradient norm, and what the command makes of them."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

import fulmen
from fulmen.browsing.command import main
from fulmen.checkpoint.names import oldest_first
from tests.diagnosis.jobs import KINDS, Plain, by_hand, fit, in_order, network, own, table
from tests.helpers import Rows, sgd, slow
from tests.processes import flags_for, on_kept_ranks
from tests.run.sweeps import At


def assert_equal(run, other):
    assert run.updates.tobytes() == other.updates.tobytes()
    assert [one.to_json() for one in run.incidents] == [one.to_json() for one in other.incidents]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in KINDS),
        ("module", {"on_nonfinite": "ignore"}),
        ("plain", {"micro_batch_size": 3}),
        ("module", {"accumulate_grad_batches": 2}),
    ],
)
def test_each_update_has_the_loss_and_the_norm_of_a_plain_loop(kind, options):
    run = fit(KINDS[kind](), in_order(table()), max_epochs=2, log_every_n_steps=3, **options)
    losses, norms = zip(*by_hand(network(), table(), 8 * options.get("accumulate_grad_batches", 1), 2), strict=True)
    updates = run.updates
    assert updates.dtype.names == ("step", "loss", "grad_norm", "skipped") and not updates.skipped.any()
    assert updates.step.tolist() == list(range(len(losses)))
    np.testing.assert_allclose([updates.loss, updates.grad_norm], [losses, norms], rtol=1e-5)
    assert run.history["grad_norm"] == [(step, updates.grad_norm[step]) for step in range(2, len(losses), 3)]
    assert Path("run/updates.bin").stat().st_size < 40 * len(losses)


def test_the_loggers_of_a_plain_module_get_no_name_that_it_has_not_logged():
    fit(Plain(), in_order(table()), logger=(rows := Rows()), log_every_n_steps=1)
    assert rows.column("grad_norm") == []


def test_several_optimizers_have_the_sum_of_their_losses_and_one_norm():
    def forward(self, batch, stage):
        return {"loss": {"a": 3 * self.net[1].bias.sum(), "b": 2 * self.net[3].bias.sum()}}

    net = network()
    expected = 3 * net[1].bias.sum().item() + 2 * net[3].bias.sum().item()
    optim = {"a": sgd(modules=r"net\.1"), "b": sgd(modules=r"net\.3")}
    (row,) = fit(own(net, forward, optim=optim), in_order(table()), max_steps=1).updates
    assert (row.loss, row.grad_norm) == pytest.approx((expected, math.sqrt(16 * 9 + 3 * 4)))


def on_two_ranks(strategy, kind, policy):
    flags = {**flags_for(strategy), "use_distributed_sampler": True, "on_nonfinite": policy}
    return fit(KINDS[kind](), in_order(table(), batch_size=4), **flags).updates


@pytest.mark.parametrize(
    ("strategy", "kind", "policy"),
    [("ddp", "module", "ignore"), slow("ddp", "manual", None), slow("fsdp", "plain", "ignore")],
)
def test_the_values_are_those_of_all_ranks(strategy, kind, policy):
    updates = on_kept_ranks(on_two_ranks, strategy, kind, policy)[0]
    expected = list(zip(*by_hand(network(), table(), 8), strict=True))
    np.testing.assert_allclose([updates.loss, updates.grad_norm], expected, rtol=1e-5)


def spoilt(run_dir="run", **options):
    return fit(own(), in_order(table(value=math.nan)), run_dir, **{"max_epochs": 2, **options})


def test_each_update_and_incident_is_there_once_after_a_kill():
    whole = spoilt(save_every=2, keep_last=None)
    assert whole.updates.step[whole.updates.skipped].tolist() == [one.step for one in whole.incidents] == [2, 8]
    for kept in (1, 2, 4):
        copy = Path(shutil.copytree("run", f"from {kept}"))
        for path in oldest_first(copy / "checkpoints")[kept:]:
            path.unlink()
        with (copy / "updates.bin").open("ab") as file:
            file.write(bytes(50))  # As a power cut leaves it.
        assert len(fulmen.Run(copy).updates) == 12
        assert_equal(spoilt(copy, save_every=2, keep_last=None), whole)


def test_a_kill_straight_after_a_save_would_find_all_its_updates_on_the_disk():
    found = []
    look = At(4, lambda: found.extend(fulmen.Run("run").updates.step.tolist()))
    fit(own(network()), in_order(table()), max_epochs=1, save_every=4, callbacks=[look])
    assert found == [0, 1, 2, 3]


def test_a_branch_and_a_mirror_have_the_earlier_updates():
    whole = spoilt("whole")
    spoilt(max_epochs=1, mirror="mirror")
    assert_equal(fulmen.Run("mirror"), fulmen.Run("run"))
    assert_equal(spoilt("branch", branch_from="run"), whole)
    shutil.rmtree("run")
    assert_equal(spoilt(mirror="mirror"), whole)


def test_a_run_that_overwrites_another_has_none_of_its_updates():
    spoilt()
    run = fit(own(), in_order(table()), max_steps=2, on_change="overwrite")
    assert len(run.updates) == 2 and run.incidents == []


def test_files_of_the_users_with_these_names_are_kept():
    Path("run").mkdir()
    for name in ("updates.bin", "incidents.jsonl"):
        Path("run", name).write_text("mine")
    assert len(spoilt().updates) == 12
    assert [path.read_bytes() for path in Path("run").iterdir() if path.is_file()].count(b"mine") == 2


def test_the_summary_and_the_plot_show_what_happened():
    spoilt(max_epochs=1, log_every_n_steps=1)
    spoilt(log_every_n_steps=1)
    summary = Path("run/summary.md").read_text().partition("## Incidents")[2]
    assert summary.count("Sample 21 is to blame") == 2
    main(["plot", "run", "--output", "curves.svg", "--values", "grad_norm"])
    picture = Path("curves.svg").read_text()
    marks = {
        kind: picture.partition(f'<g id="{kind}">')[2].partition("</g>")[0] for kind in ("skipped update", "resume")
    }
    assert [text.count("<use") for text in marks.values()] == [2, 1] and 'id="rollback"' not in picture


def diff(capsys, *arguments):
    capsys.readouterr()
    main(["diff", *arguments])
    return capsys.readouterr().out


def test_diff_names_the_settings_and_the_first_step_that_differ(capsys):
    fit(own(), DataLoader(table(), 8), "a")
    fit(own(optim=sgd(0.2)), DataLoader(table(), 8), "rate")
    fit(own(), DataLoader(table(label=1), 8), "label")
    fit(own(), DataLoader(table(), 8), "longer", max_epochs=2)
    found = {name: json.loads(diff(capsys, "a", name, "--json")) for name in ("a", "rate", "label", "longer")}
    assert {name: one["first_step"] for name, one in found.items()} == {
        "a": None,
        "rate": 1,
        "label": 2,
        "longer": None,
    }
    assert list(found["rate"]["recipe"].values()) == [[0.1, 0.2]] and found["a"]["recipe"] == {}
    assert "The runs part at step 1." in diff(capsys, "a", "rate") and "0.2" in diff(capsys, "a", "rate")
    assert "The 6 updates that both have made are the same" in diff(capsys, "a", "longer")
    with pytest.raises(SystemExit, match="nowhere is no run"):
        main(["diff", "a", "nowhere"])


def test_diff_and_the_journal_import_no_torch():
    spoilt()
    script = """
import sys, fulmen
from fulmen.browsing.command import main
main(["diff", "run", "run"])
print(fulmen.Run("run").incidents[0], fulmen.Run("run").updates)
assert "torch" not in sys.modules
"""
    assert "are the same, to the bit" in subprocess.check_output([sys.executable, "-c", script], text=True)
