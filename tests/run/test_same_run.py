"""A call resumes a folder, or returns its result, only if it would have made that run itself."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from loguru import logger

import fulmen
from fulmen.checkpoint import reading
from tests.helpers import PYTHONPATH, assert_same, classifier, sgd, slow
from tests.processes import on_kept_ranks, rank, whole_weights
from tests.run import sweeps
from tests.run.experiment import Script, save_pretrained_models
from tests.run.stops import FLAGS
from tests.run.sweeps import contents

SAME_BATCH, SAMPLES = "the same weights and batch now give a", "the training samples differ"
HARMFUL = {
    "lr": r"lr.* was 0\.1 and is now 0\.05",
    "weight decay": "weight_decay",
    "optimizer": "SGD.* is now .*Adam",
    "lr_lambda": "the rate at step 1 in the schedule",
    "helper": f"{SAME_BATCH} loss",
    "constant": f"{SAME_BATCH} loss",
    "smoothing": f"{SAME_BATCH} loss",
    "layer code": f"{SAME_BATCH} loss",
    "dropout": f"{SAME_BATCH} loss",
    "detach": f"{SAME_BATCH} gradient norm",
    "transform": SAMPLES,
    "labels": SAMPLES,
    "label masking": SAMPLES,
    "fold": SAMPLES,
    "unseeded split": f"{SAMPLES} .*random split",
    "validation set": "the validation samples differ",
    "seed": "the script's seed was 1 and is now 2",
    "initialization": "the initial weights differ",
    "pretrained weights": "the initial weights differ",
    "width": "parameters",
    "freezing": "frozen",
    "tensor": f"the tensor projection differs|{SAME_BATCH} loss",
    "unseeded tensor": f"the tensor projection differs|{SAME_BATCH} loss",
    "config": "config.fold",
    "hub id": "module.base",
    "validation loss": f"{SAME_BATCH} validation loss",
}
# The first are edits. The others are settings of both calls, which would differ of themselves.
HARMLESS = [
    "nothing",
    "rename",
    "logged value",
    "data path",
    "workers",
    "host",
    "hydra",
    "set",
    "token",
    "watcher",
    "longer",
]
SETTINGS = ["unseeded", "seeded late", "fp16", "bf16", "loose kernels", "kill after a save"]
NOT_FOR = {
    "plain": {"hub id"},
    "manual": {"hub id", "watcher"},
    "transformers": {"layer code", "dropout", "detach", "initialization", "width", "freezing"},
    "killed": {"validation loss"},  # It changes no weight, and the run's own validations score them.
}
KINDS = [
    ("module", 1, None),
    ("plain", 1, None),
    slow("manual", 1, None),
    slow("transformers", 1, None),
    slow("module", 2, None),
    slow("plain", 2, None),
    slow("module", 2, "fsdp"),
]
STATES = ["finished", "killed", "signalled"]


def on_all_ranks(function, *arguments, ranks):
    save_pretrained_models()
    return on_kept_ranks(function, *arguments, ranks=ranks, timeout=230) if ranks > 1 else [function(*arguments)]


def begin(kind, ranks, setting, state):
    Script(None, kind, setting, ranks).fit(stop=state)


def refusals(kind, ranks, setting, edits):
    found = {}
    for edit in edits:
        try:
            found[edit] = f"no refusal, and {Script(edit, kind, setting, ranks).fit()[1].metrics}"
        except ValueError as error:
            found[edit] = str(error)
    return found


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize(("kind", "ranks", "setting"), KINDS)
def test_a_harmful_edit_is_refused_and_nothing_is_written(kind, ranks, setting, state):
    edits = [edit for edit in HARMFUL if edit not in NOT_FOR.get(kind, set()) | NOT_FOR.get(state, set())]
    on_all_ranks(begin, kind, ranks, setting, state, ranks=ranks)
    before = contents(Path("run"))
    for found in on_all_ranks(refusals, kind, ranks, setting, edits, ranks=ranks):
        if ranks > 1:  # No run could begin with this.
            assert "the ranks hold different samples" in found.pop("unseeded split")
        assert {edit: text for edit, text in found.items() if not re.search(HARMFUL[edit], text)} == {}
        assert all("on_change" in text and "branch_from" in text for text in found.values())
    assert contents(Path("run")) == before


def reruns(kind, ranks, setting, state, cases):
    """Returns the warnings of each second call, and its weights beside an unbroken run's."""
    found, warnings = {}, []
    sink = logger.add(lambda message: warnings.append(message.record["message"]), level="WARNING")
    for case in cases:
        first = Script(None, kind, case if case in SETTINGS else setting, ranks)
        first.fit(case, stop=state)
        second = Script(case, kind, first.setting, ranks)
        warnings.clear()
        module, _ = second.fit(case)
        found[case] = [list(warnings), whole_weights(module), None]
        if case not in ("unseeded", "seeded late", "loose kernels", "workers"):
            found[case][2] = whole_weights(second.fit(f"whole {case}")[0])
    logger.remove(sink)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize(("kind", "ranks", "setting"), KINDS)
def test_a_harmless_edit_resumes_without_a_word(kind, ranks, setting, state):
    cases = [case for case in HARMLESS + (SETTINGS if setting is None else []) if case not in NOT_FOR.get(kind, ())]
    for case, (warnings, weights, unbroken) in on_all_ranks(reruns, kind, ranks, setting, state, cases, ranks=ranks)[
        0
    ].items():
        assert warnings == [], case
        assert_same(weights, unbroken or weights, exactly=True)


@pytest.mark.parametrize("state", STATES)
def test_a_step_that_no_seed_repeats_is_said_to_be_so_and_goes_on(state, said):
    Script(setting="wild draws").fit(stop=state)
    assert Script(setting="wild draws").fit()[1].stop_reason == "max_epochs"
    assert ["whatever the seed" in warning for warning in said["WARNING"]] == [True]


def test_the_pretrained_weights_of_an_unseeded_script_count():
    save_pretrained_models()
    for edit in (None, None):
        Script(edit, "transformers", "unseeded").fit()
    with pytest.raises(ValueError, match="the initial weights differ"):
        Script("pretrained weights", "transformers", "unseeded").fit()


def experiments(kind, ranks, state):
    """Returns the folder of each call, and whether its weights are those of a run of its own."""
    found = []
    Script(None, kind, ranks=ranks).fit("runs/a", stop=state)
    for edit in ("constant", "fold", "lr", None, "fold", "constant"):
        module, result = Script(edit, kind, ranks=ranks).fit("runs/a", on_change="new")
        alone, _ = Script(edit, kind, ranks=ranks).fit(f"alone/{edit}")
        assert_same(module, alone, exactly=True)
        assert (result.run_dir / "metrics.csv").read_text() == Path(f"alone/{edit}/metrics.csv").read_text()
        found.append(result.run_dir.name)
    return found


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("state", ["finished", "killed"])
@pytest.mark.parametrize(("kind", "ranks"), [("module", 1), ("plain", 1), slow("module", 2), slow("manual", 2)])
def test_each_experiment_gets_its_folder_and_finds_it_again(kind, ranks, state):
    for found in on_all_ranks(experiments, kind, ranks, state, ranks=ranks):
        assert found == ["a-2", "a-3", "a-4", "a", "a-3", "a-2"]


def sweep_trial(factor, **options):
    def forward(self, batch, stage):
        return {"loss": factor * torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])}

    module = classifier(forward=forward, optim=sgd())
    return sweeps.fit(given=module, max_steps=1, on_change="new", **options).run_dir.name


def test_choosing_among_siblings_that_differ_only_in_their_code_reads_two_runs():
    names = [sweep_trial(factor) for factor in range(1, 9)]
    assert names == ["a", *(f"a-{number}" for number in range(2, 9))]
    with mock.patch.object(reading, "read_lazily", wraps=reading.read_lazily) as read:
        assert sweep_trial(7) == "a-7"
    assert {call.args[0].parent.parent.name for call in read.call_args_list} == {"a", "a-7"}


@pytest.mark.slow
def test_spawned_ranks_move_on_to_a_sibling_too():
    script = """
import sys, torch, fulmen
from tests.helpers import batches, classifier, loader

def forward(self, batch, stage):
    return {"loss": int(sys.argv[1]) * torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])}

if __name__ == "__main__":
    flags = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_fork", "max_epochs": 1}
    for sys.argv[1:] in (["1"], ["2"], ["1"]):
        print("folder", fulmen.fit(classifier(forward=forward), loader(batches([2] * 4)), **flags).run_dir.name)
"""
    Path("train.py").write_text(script)
    environment = os.environ | {"PYTHONPATH": PYTHONPATH}
    printed = subprocess.run([sys.executable, "train.py"], env=environment, capture_output=True, text=True)
    assert re.findall(r"^folder (.*)", printed.stdout, re.M) == ["train", "train-2", "train"], printed.stderr


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("edit", ["lr", "constant"])
def test_overwrite_starts_again_and_keeps_the_users_files(edit):
    Script().fit(mirror="mirror", max_epochs=3)
    Path("run/notes.txt").write_text("mine")
    module, _ = Script(edit).fit(on_change="overwrite", mirror="mirror")
    alone, _ = Script(edit).fit("alone")
    for folder in ("run", "mirror"):
        assert_same(fulmen.Run(folder).load_into(Script().module()), alone, exactly=True)
        assert Path(folder, "metrics.csv").read_text() == Path("alone/metrics.csv").read_text()
        assert len(list(Path(folder, "checkpoints").iterdir())) == 2
    assert_same(module, alone, exactly=True)
    assert Path("run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("state", STATES)
def test_warn_goes_on_and_says_what_differs(state, said):
    Script().fit(stop=state)
    Script("constant").fit(on_change="warn")
    assert [SAME_BATCH in warning for warning in said["WARNING"]] == [True]


def test_a_refused_module_has_its_own_weights_back():
    Script().fit(stop="killed")
    script = Script("constant")
    module, fresh = script.module(), script.module()
    with mock.patch.object(script, "module", lambda: module), pytest.raises(ValueError, match=SAME_BATCH):
        script.fit()
    assert_same(module, fresh, exactly=True)


def test_a_longer_run_is_a_new_one_only_if_its_schedule_was_inferred():
    for scheduler, expected in ((None, "a"), ("CosineAnnealingLR", "a-2")):
        for epochs in (1, 2):
            module = classifier(optim=sgd(scheduler=scheduler))
            result = sweeps.fit(f"{scheduler}/a", module, max_epochs=epochs, on_change="new")
        assert result.run_dir.name == expected


def test_a_corpus_with_the_same_names_or_a_cut_shard_is_refused():
    def fit():
        shards = fulmen.Shards(sorted(Path().glob("*.txt")), lambda path: map(float, path.read_text().split()))
        forward = lambda self, batch, stage: {"loss": self.net(batch.float().view(-1, 1)).square().mean()}  # noqa: E731
        module = fulmen.Module(forward=forward, net=torch.nn.Linear(1, 1))
        fulmen.fit(module, fulmen.DataModule(shards, batch_size=4), run_dir="run", max_steps=3, **FLAGS)

    for name in ("a", "b"):
        Path(f"{name}.txt").write_text("1 2 3 4 5 6 7 8 9")
    fit()
    Path("b.txt").write_text("1 2 3")
    with pytest.raises(ValueError, match=r"another size: b\.txt"):
        fit()
    Path("b.txt").write_text("1 2 3 4 5 6 7 8 9")
    Path("a.txt").write_text("9 8 7 6 5 4 3 2 1")
    with pytest.raises(ValueError, match=SAMPLES):
        fit()


def test_the_check_costs_one_step_and_a_few_samples():
    calls, reads = [], []

    class Counted(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    def forward(self, batch, stage):
        calls.append(stage)
        return {"loss": self.net(batch[0]).square().mean()}

    for expected in (50 + 1, 1):  # The second call finds the run finished.
        calls.clear(), reads.clear()
        sweeps.fit(
            given=classifier(forward=forward),
            on=fulmen.DataModule(Counted(torch.ones(200, 4)), batch_size=4),
            max_epochs=1,
            save_every=5,
        )
        assert (len(calls), len(reads)) == (expected, 4 * (expected - 1) + 8)


def with_an_unseeded_split(kind):
    with pytest.raises(ValueError, match="the ranks hold different samples"):
        Script("unseeded split", kind, ranks=2).fit()
    return None if rank() else list(Path().rglob("run/*"))  # Rank 0 may still be removing the folder.


@pytest.mark.parametrize("kind", ["module", "plain"])
def test_ranks_that_have_split_the_data_differently_are_refused(kind):
    assert on_kept_ranks(with_an_unseeded_split, kind)[0] == []
