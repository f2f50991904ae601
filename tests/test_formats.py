"""What a released version wrote opens whole. A new format adds a folder to `fixtures`, and changes none.

python -m tests.test_formats NEW_FOLDER
"""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen
from fulmen import callbacks as cb
from tests import released_stops
from tests.helpers import ROOT, assert_same, classifier, train_by_hand
from tests.processes import flags_for, on_ranks, whole_weights
from tests.run.stops import FLAGS
from tests.run.test_resume import Seen

FIXTURES = sorted((ROOT / "tests/fixtures").iterdir())
STOPS = sorted((ROOT / "tests/fixtures").glob("*/stops/*.ckpt"))
X, Y = torch.arange(48.0).sin().view(12, 4), torch.arange(12) % 3
OPTIM = {"optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9}, "scheduler": {"type": "ExponentialLR", "warmup": 1}}


def linear(inputs=4):
    layer = nn.Linear(inputs, 3)
    layer.weight.data, layer.bias.data = torch.arange(3.0 * inputs).cos().view(3, inputs), torch.zeros(3)
    return layer


def run(run_dir, steps, sharded=False, **options):
    module, probe, seen = classifier(net=linear(), optim=OPTIM), linear(3), Seen()
    callbacks = [
        cb.OnlineProbe("probe", "preds", "target", probe, optim=OPTIM),
        cb.OnlineKNN("knn", "preds", "target", 12, 1),
        cb.EMA("net", decay=0.5),
        cb.Listeners([cb.MetricListener("val_loss", path="best.ckpt")]),
        cb.ReportMetrics(len),
        seen,
    ]
    dataset = torch.utils.data.TensorDataset(X, Y)
    data = fulmen.DataModule(dataset, dataset, batch_size=2 if sharded else 4, shuffle=False)
    flags = {**FLAGS, **flags_for("fsdp"), "sharded_checkpoints": True} if sharded else FLAGS
    fulmen.fit(
        module, data, run_dir=run_dir, max_steps=steps, seed=0, keep_last=1, callbacks=callbacks, **flags, **options
    )
    return whole_weights(module.net), probe.state_dict(), len(seen.samples) // data.batch_size


def updater(**options):
    module = classifier(net=linear(), optim={"optimizer": {"type": "SGD", "lr": 0.1}, "scheduler": None})
    return fulmen.ModelUpdater(
        module, memory_size=8, batch_size=8, max_epochs=1, output_state_folder="state", **FLAGS, **options
    )


def samples(rows):
    return [(x, int(y), {"note": "é"}) for x, y in zip(X[rows], Y[rows], strict=True)]


def write_fixtures():
    run("run", 4)
    Path("best.ckpt").unlink()
    on_ranks(run, "sharded", 4, True)
    updater().update(samples(slice(4)), samples(slice(4)), "first")
    for name in ("run/tensorboard", "sharded/tensorboard", "best.ckpt"):
        shutil.rmtree(name)


def by_hand(steps):
    net, probe, average = linear(), linear(3), None
    optimizer = torch.optim.SGD([*net.parameters(), *probe.parameters()], momentum=0.9)
    for step in range(steps):
        x, y = X.split(4)[step % 3], Y.split(4)[step % 3]
        optimizer.param_groups[0]["lr"] = 0.1 * 0.9 ** max(0, step - 1)
        optimizer.zero_grad()
        (F.cross_entropy(net(x), y) + F.cross_entropy(probe(net(x).detach()), y)).backward()
        optimizer.step()
        average = {name: ((average or net.state_dict())[name] + now) / 2 for name, now in net.state_dict().items()}
    return average, probe.state_dict()


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def released(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["run", "sharded"])
def test_a_run_goes_on(released, name, said):
    *weights, steps_made = on_ranks(run, name, 7, True)[0] if name == "sharded" else run(name, 7)
    assert_same(weights, by_hand(7))
    assert (steps_made, said["WARNING"]) == (3, [])
    assert [line.split(",")[0] for line in Path(name, "metrics.csv").read_text().splitlines()] == ["step", *"2356"]


def stops_by_hand(batches, function, window):
    net = released_stops.network()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    loss = released_stops.centred_loss if function is released_stops.global_forward else released_stops.mean_loss
    for _, joined in itertools.groupby(batches, key=lambda batch: (batch[0], batch[1] // window)):
        inputs = [torch.tensor(samples).float()[:, None] for _, _, samples in joined]
        optimizer.zero_grad()
        loss(torch.cat(list(map(net, inputs))), torch.cat(inputs)).backward()
        optimizer.step()
    return net


@pytest.mark.parametrize("path", STOPS, ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_a_run_stopped_in_an_epoch_goes_on_with_the_same_samples(path, said):
    Path("run/checkpoints").mkdir(parents=True)
    shutil.copy(path, f"run/checkpoints/epoch=1-step={torch.load(path)['global_step']}.ckpt")
    whole, recorder = json.loads(path.with_name("batches.json").read_text())[path.stem], released_stops.Recorder()
    net = released_stops.run(path.stem, "run", recorder)
    assert [batch for batch in recorder.batches if batch[:2] > [1, 2]] == [one for one in whole if one[:2] > [1, 2]]
    assert recorder.batches == whole[-len(recorder.batches) :]
    assert said["WARNING"] == []
    if path.stem != "passes":  # BatchNorm sees one pass there, not the batch.
        assert_same(net, stops_by_hand(whole, *released_stops.CASES[path.stem][1:]))


def test_an_updaters_state_goes_on(released):
    (again := updater(input_state_folder="state")).update(samples(slice(4, 8)), samples(slice(4, 8)), "second")
    expected = train_by_hand(linear(), [(X[:4], Y[:4]), (X[:8], Y[:8])])
    assert_same(again.module.net, expected)
    assert [update["task_id"] for update in again.history] == ["first", "second"]
    assert again.history[-1]["tasks"]["first"]["val_loss"] == pytest.approx(
        F.cross_entropy(expected(X[:4]), Y[:4]).item()
    )


if __name__ == "__main__":
    from tests.test_formats import write_fixtures as importable  # Other processes must find it by name.

    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    importable()
