import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanSquaredError

import fulmen
from fulmen import callbacks as cb
from tests.callbacks.models import columns, data, forward, head, model, samples
from tests.helpers import Rows, assert_same, fp16, loader, sgd, train_by_hand, trainer
from tests.processes import flags_for, on_kept_ranks, on_ranks, rank
from tests.run.stops import FLAGS


def probe_a_frozen_model(strategy=None):
    module, probe = model(plain=True, optim=None).requires_grad_(False), head()
    callback = cb.OnlineProbe("probe", "features", "y", probe, optim=sgd(0.5))
    run = trainer(
        max_epochs=1, accumulate_grad_batches=2, callbacks=[callback], **flags_for(strategy) if strategy else {}
    )
    run.fit(module, data(21, batch_size=2 if strategy else 4, shuffle=False))
    assert list(module.callbacks_modules) == list(module.callbacks_metrics) == ["probe"]
    return probe.state_dict(), run.callback_metrics, run.global_step


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("strategy", [None, "ddp", "fsdp"])
def test_a_probe_equals_a_plain_loop_on_large_batches(strategy):
    backbone, (x, y), (val_x, val_y) = model(plain=True).backbone, columns(samples(21)), columns(samples(7, 1))
    expected = train_by_hand(head(), list(zip(backbone(x).detach().split(8), y.split(8), strict=True)), lr=0.5)
    logits = expected(backbone(val_x))
    for weights, metrics, steps in (
        on_kept_ranks(probe_a_frozen_model, strategy) if strategy else [probe_a_frozen_model()]
    ):
        assert_same(weights, expected)
        assert metrics["val_probe_loss"].item() == pytest.approx(F.cross_entropy(logits, val_y).item())
        assert metrics["val_probe_acc"].item() == pytest.approx((logits.argmax(1) == val_y).float().mean().item())
        assert steps == 3


def test_a_probes_schedule_spans_the_run_and_its_accuracy_can_be_monitored():
    rows, callback = Rows(), cb.OnlineProbe("probe", "features", "y", head(), optim=sgd(1.0, scheduler="LinearLR"))
    options = {"max_steps": 4, "log_every_n_steps": 1, "logger": rows, "monitor": "val_probe_acc", **FLAGS}
    result = fulmen.fit(model(optim=None), data(8), run_dir="run", callbacks=[callback], **options)
    assert rows.column("lr_probe") == pytest.approx([1, 0.75, 0.5, 0.25])
    assert result.metrics["val_probe_acc"] == pytest.approx(max(rows.column("val_probe_acc")))


@pytest.mark.parametrize("flags", [dict, lambda: {"plugins": fp16()}])
def test_a_probes_nan_skips_only_its_own_update(flags, said):
    watched, alone, probe = model(), model(), head()
    callback = cb.OnlineProbe("probe", "features", "y", probe, loss=lambda preds, _: preds.sum() * torch.nan)
    for module, callbacks in ((watched, [callback]), (alone, [])):
        torch.manual_seed(0)
        trainer(max_epochs=5, callbacks=callbacks, **flags()).fit(module, data())
    assert_same([watched.backbone.state_dict(), probe.state_dict()], [alone.backbone.state_dict(), head().state_dict()])
    assert watched.skipped_updates == 0 and len(said["WARNING"]) == 1


class Decoder(cb.TrainableCallback):
    def forward(self, read, stage):
        preds = self.network(read("features"))
        return {"loss": F.mse_loss(preds, read("x")), "preds": preds, "target": read("x"), "log": {"one": 1}}


def test_a_callback_of_ones_own():
    decoder = Decoder("decoder", nn.Linear(6, 4), metrics={"train": {"mse": MeanSquaredError()}})
    run = trainer(max_epochs=1, callbacks=[decoder])
    run.fit(model(), data())
    logged = {name: value.item() for name, value in run.callback_metrics.items()}
    assert logged["train_decoder_mse"] == pytest.approx(logged["train_decoder_loss"])
    assert logged["val_decoder_one"] == 1


class Votes(CatMetric):
    def update(self, preds, target):
        super().update(preds.flatten())


def knn_votes(distance, strategy=None, **options):
    knn = cb.OnlineKNN("knn", "x", "y", 30, 5, distance=distance, chunk_size=4, metrics={"votes": Votes()}, **options)
    run = trainer(max_epochs=1, val_check_interval=3, callbacks=[knn], **flags_for(strategy) if strategy else {})
    run.fit(module := model(plain=True), data(49, batch_size=4 if strategy else 8, shuffle=False))
    (found,) = run.validate(module, data(val=8, batch_size=4), verbose=False)
    return [found[f"val_knn_votes_{index}"] for index in range(24)]


@pytest.mark.parametrize(("distance", "strategy"), [("cosine", None), ("euclidean", None), ("cosine", "ddp")])
def test_knn_against_scikit_learn(distance, strategy):
    reference = KNeighborsClassifier(5, metric=distance).fit(*columns(samples(49)[-30:]))
    found = on_kept_ranks(knn_votes, distance, strategy)[0] if strategy else knn_votes(distance)
    assert found == pytest.approx(reference.predict_proba(columns(samples(8, 1))[0]).flatten().tolist())


@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
def test_knn_weighs_votes_by_similarity(distance):
    reference = KNeighborsClassifier(5, metric=distance, weights=lambda distances: np.exp(-distances / 0.2))
    expected = reference.fit(*columns(samples(49)[-30:])).predict_proba(columns(samples(8, 1))[0]).flatten().tolist()
    assert knn_votes(distance, temperature=0.2) == pytest.approx(expected, abs=1e-5)


def ranks_of(strategy=None):
    torch.manual_seed(0)
    left, right = torch.linalg.qr(torch.randn(41, 4).double())[0], torch.linalg.qr(torch.randn(4, 4).double())[0]
    matrices = [left * torch.tensor(values) @ right for values in ([5, 0, 0, 0], [2, 2, 2, 0], [2, 1, 1, 0], [0] * 4)]
    loaders = [torch.utils.data.StackDataset(x=matrix) for matrix in matrices]
    run = trainer(callbacks=[cb.RankMe("rank", "x")], **flags_for(strategy) if strategy else {})
    found = run.validate(model(forward=lambda *_: {}), fulmen.DataModule(val=loaders, batch_size=4), verbose=False)
    return [values[f"val_rank/dataloader_idx_{index}"] for index, values in enumerate(found)]


def test_rankme_on_matrices_of_known_rank():
    for found in (ranks_of(), *on_kept_ranks(ranks_of, "ddp")):
        assert found == pytest.approx([1, 3, 2**1.5, 0], abs=1e-4)


def test_rankme_without_validation_reads_the_latest_training_samples():
    run = trainer(max_epochs=1, callbacks=[cb.RankMe("rank", "x", queue_length=6)])
    run.fit(model(), data(val=0, shuffle=False))
    shares = F.normalize(torch.linalg.svdvals(columns(samples(24)[-6:])[0]), p=1, dim=0)
    assert run.callback_metrics["train_rank"].item() == pytest.approx((-shares @ shares.log()).exp().item(), abs=1e-4)


def gradient_norms(strategy=None):
    flags = flags_for(strategy) if strategy else {"plugins": fp16(init_scale=512)}
    run = trainer(
        max_epochs=1,
        accumulate_grad_batches=4,
        gradient_clip_val=0.01,
        callbacks=cb.GradientNorm(per_module=True),
        **flags,
    )
    run.fit(model(plain=True), data(16, val=0, batch_size=2 if strategy else 4))
    return {name: value.item() for name, value in run.callback_metrics.items() if name.startswith("grad")}


@pytest.mark.parametrize("strategy", [None, "fsdp"])
def test_gradient_norms_are_true_ones(strategy):
    module, (x, y) = model(plain=True), columns(samples(16))
    F.cross_entropy(module.head(module.backbone(x)), y).backward()
    parts = {"grad_norm_default": module, "grad_norm/head": module.head, "grad_norm/backbone": module.backbone}
    expected = {name: nn.utils.clip_grad_norm_(part.parameters(), 9).item() for name, part in parts.items()}
    found = on_kept_ranks(gradient_norms, strategy)[1] if strategy else gradient_norms()
    assert found == pytest.approx(
        {**expected, "grad_norm": expected["grad_norm_default"], "grad_norm_default_clipped": 0.01}, rel=5e-3
    )


def test_parameters_without_a_gradient_are_named_once(said):
    trainer(max_epochs=3, callbacks=cb.GradientNorm()).fit(model(idle=nn.Linear(1, 1)), data())
    assert said["WARNING"] == ["GradientNorm: these 2 parameters have had no gradient: idle.weight, idle.bias."]


def test_throughput_on_a_scripted_clock(monkeypatch):
    def spend(seconds, result):
        clock[0] += seconds
        return result

    clock, rows = [0.0], Rows()
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    module = model(forward=lambda self, batch, stage: spend(3 if stage == "fit" else 99, forward(self, batch, stage)))
    slow = data(collate_fn=lambda samples: spend(1, torch.utils.data.default_collate(samples)))
    trainer(max_epochs=1, val_check_interval=2, log_every_n_steps=3, logger=rows, callbacks=cb.Throughput()).fit(
        module, slow
    )
    assert (rows.column("items_per_second"), rows.column("data_wait_share")) == ([1, 1], [0.25, 0.25])
    assert 50 < rows.column("peak_memory_mb")[0] < 50_000


def write_predictions(kind, strategy=None):
    rows = samples(11)
    padded = strategy and torch.utils.data.DistributedSampler(rows, 2, rank(), shuffle=True)
    given = {
        "data module": lambda: fulmen.DataModule(predict=rows, batch_size=2 if strategy else 3),
        "plain": lambda: DataLoader(rows, 2, shuffle=not strategy),
        "padded": lambda: DataLoader(rows, 2, sampler=padded),
    }[kind]()
    flags = flags_for(strategy) | {"use_distributed_sampler": True} if strategy else {}
    writer = cb.PredictionWriter(["features", "y"], "out", rows_per_file=4)
    trainer(callbacks=writer, **flags).predict(model(plain=True), given, return_predictions=False)


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [("data module", None), ("plain", None), ("data module", "ddp"), ("plain", "ddp"), ("padded", "ddp")],
)
def test_predictions_are_written_once_and_in_order(kind, strategy):
    Path("out").mkdir()
    Path("out/predictions-00007.safetensors").touch()
    on_kept_ranks(write_predictions, kind, strategy) if strategy else write_predictions(kind)
    parts, (x, y) = [load_file(path) for path in sorted(Path("out").glob("*.safetensors"))], columns(samples(11))
    assert [len(part["y"]) for part in parts] == [4, 4, 3]
    found = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    assert_same(found, {"features": model(plain=True).backbone(x), "y": y})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cb.OnlineProbe("p", "featurs", "y", head()), r"OnlineProbe\('p'\).*Did you mean 'features'"),
        (lambda: cb.OnlineProbe("p", "x", "y", head()), r"OnlineProbe\('p'\).*shapes cannot be multiplied"),
        (lambda: cb.OnlineProbe("p", "features", "x", head()), "needs class numbers"),
        (lambda: cb.OnlineKNN("k", "y", "y"), r"OnlineKNN\('k'\): needs 'y' as \[samples, features\]"),
        (lambda: cb.RankMe("r", "loss"), r"RankMe\('r'\): needs one row per sample"),
    ],
)
def test_a_wrong_key_or_shape_lists_what_there_is(make, message):
    with pytest.raises(ValueError, match=message + r".*The state has: loss \[\], features \[4, 6\].*batch has: x"):
        trainer(max_epochs=1, callbacks=make()).fit(model(), data())


def test_bad_names_and_settings():
    with pytest.raises(ValueError, match="have the same name"):
        trainer(callbacks=[cb.RankMe("a", "x"), cb.OnlineKNN("a", "x", "y")]).fit(model(), data())
    with pytest.raises(ValueError, match="cannot be a submodule's"):
        cb.RankMe("a.b", "x")
    with pytest.raises(ValueError, match=r"OnlineProbe\('p'\).optim.lr: belongs inside"):
        cb.OnlineProbe("p", "x", "y", head(), optim={"lr": 1})
    with pytest.raises(ValueError, match="Pad all batches"):
        ragged = loader([{"x": torch.ones(2, 4), "t": torch.ones(2, width)} for width in (1, 2)])
        trainer(callbacks=cb.PredictionWriter("t", "out")).predict(model(), ragged)
    assert list(Path("out").iterdir()) == []


@pytest.mark.parametrize("val", [7, 0])
def test_readers_get_this_epochs_values_whatever_the_order(val):
    reports, rows, metrics = [], Rows(), {"train": {"mse": MeanSquaredError()}}
    callbacks = [cb.ReportMetrics(reports.append), Decoder("decoder", nn.Linear(6, 4), metrics=metrics)]
    trainer(max_epochs=2, callbacks=callbacks, logger=rows).fit(model(), data(val=val))
    for name in ("train_decoder_loss", "train_decoder_mse"):
        assert [report[name] for report in reports] == pytest.approx(rows.column("train_decoder_mse"))


def test_a_probe_cannot_change_what_it_reads_or_the_model():
    batch, module = dict(zip("xy", columns(samples(4)), strict=True)), model()
    in_place = cb.OnlineProbe("probe", "x", "y", nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 3)))
    trainer(max_epochs=1, callbacks=in_place).fit(module, loader([batch]))
    assert_same(batch["x"], columns(samples(4))[0], exactly=True)
    with pytest.raises(ValueError, match="shares parameters with the module"):
        trainer(callbacks=cb.OnlineProbe("shared", "features", "y", module.head)).fit(module, data())


@pytest.mark.parametrize("loss", [None, F.cross_entropy, nn.CrossEntropyLoss()])
def test_unlabelled_samples_count_for_nothing(loss):
    x, y = columns(samples(4))
    given = [{"x": x, "y": y, "label": label} for label in (y, torch.full((4,), -100))]
    probe, expected = cb.OnlineProbe("probe", "features", "label", head(), loss), head()(model(plain=True).backbone(x))
    (found,) = trainer(callbacks=probe).validate(model(plain=True), loader(given), verbose=False)
    assert found["val_probe_loss"] == pytest.approx(F.cross_entropy(expected, y).item())
    assert found["val_probe_acc"] == (expected.argmax(1) == y).float().mean()


def test_a_callback_that_leaves_a_run_takes_its_metrics_along():
    fulmen.fit(
        model(),
        data(),
        run_dir="run",
        max_epochs=1,
        seed=0,
        callbacks=cb.OnlineProbe("p", "features", "y", head()),
        **FLAGS,
    )
    found = fulmen.fit(model(), data(), run_dir="run", max_epochs=2, seed=0, **FLAGS).metrics
    assert set(found) == {"train_loss", "train_loss_epoch", "val_loss", "lr_default", "grad_norm"}


def write_texts(ranks):
    ids = [f"é|{index}\n" * (index % 3) for index in range(11)]
    samples = [{"id": text, "x": torch.full((4,), float(index))} for index, text in enumerate(ids)]
    module = fulmen.Module(forward=lambda self, batch, stage: {"first": batch["x"][:, 0]}, net=nn.Linear(1, 1))
    writer = fulmen.callbacks.PredictionWriter(["id", "first"], "out", rows_per_file=4)
    run = trainer(callbacks=[writer], **flags_for("ddp") if ranks > 1 else {})
    run.predict(module, fulmen.DataModule(predict=samples, batch_size=5), return_predictions=False)
    return ids


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("ranks", [1, 2])
def test_predictions_have_their_text_ids_beside_them(ranks):
    ids = on_ranks(write_texts, ranks, ranks=ranks)[0]
    files = [safe_open(path, "pt") for path in sorted(Path("out").iterdir())]
    assert [text for file in files for text in json.loads(file.metadata()["id"])] == ids
    assert torch.cat([file.get_tensor("first") for file in files]).tolist() == list(range(11))


def test_a_probe_on_tokens_is_told_to_flatten_them():
    def with_tokens(self, batch, stage):
        return forward(self, batch, stage) | {"tokens": torch.ones(4, 5, 6), "tags": torch.ones(4, 5).long()}

    with pytest.raises(ValueError, match="one row for each token"):
        trainer(max_epochs=1, callbacks=cb.OnlineProbe("p", "tokens", "tags", head())).fit(
            model(forward=with_tokens), data()
        )
