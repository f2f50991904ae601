"""A metric of every domain, against the same metric updated once with all the data."""

import pytest
import torch
import torchmetrics as tm
from torchmetrics import (
    audio,
    classification,
    clustering,
    detection,
    image,
    nominal,
    retrieval,
    segmentation,
    shape,
    text,
    wrappers,
)

import fulmen
from tests.helpers import loader, mlp, trainer
from tests.processes import flags_for, on_kept_ranks, rank


def accuracy(**options):
    return classification.MulticlassAccuracy(3, **options)


METRICS = {
    "accuracy": (accuracy, "scores", "classes"),
    "auroc": (lambda: classification.MulticlassAUROC(3), "scores", "classes"),
    "binned": (lambda: classification.BinaryAveragePrecision(thresholds=50), "share", "binary"),
    "calibration": (classification.BinaryCalibrationError, "share", "binary"),
    "mae": (tm.MeanAbsoluteError, "share", "value"),
    "pearson": (tm.PearsonCorrCoef, "share", "value"),
    "spearman": (tm.SpearmanCorrCoef, "share", "value"),
    "r2": (tm.R2Score, "share", "value"),
    "snr": (audio.SignalNoiseRatio, "scores", "signal"),
    "information": (clustering.MutualInfoScore, "binary", "classes"),
    "iou": (detection.panoptic_qualities.PanopticQuality, "segments", "segments"),
    "ssim": (lambda: image.StructuralSimilarityIndexMeasure(data_range=1.0), "image", "other image"),
    "cramer": (lambda: nominal.CramersV(3, bias_correction=False), "binary", "classes"),
    "map": (retrieval.RetrievalMAP, "share", "binary", "classes"),
    "dice": (lambda: segmentation.GeneralizedDiceScore(2, input_format="index"), "mask", "other mask"),
    "procrustes": (shape.ProcrustesDisparity, "points", "other points"),
    "perplexity": (text.Perplexity, "logits", "tokens"),
    "wer": (text.WordErrorRate, "words", "other words"),
    "max": (tm.MaxMetric, "value"),
    "mean": (tm.MeanMetric, "value"),
    "minmax": (lambda: wrappers.MinMaxMetric(accuracy()), "scores", "classes"),
    "classwise": (lambda: wrappers.ClasswiseWrapper(accuracy(average=None)), "scores", "classes"),
    "multioutput": (lambda: wrappers.MultioutputWrapper(tm.MeanSquaredError(), 3), "scores", "signal"),
    "composed": (lambda: 1 - accuracy(), "scores", "classes"),
}
METRICS["iou"] = (lambda: detection.PanopticQuality({0}, {1}), "segments", "other segments")


def columns(count=48):
    torch.manual_seed(0)
    shapes = {"scores": (3,), "signal": (3,), "share": (), "value": (), "logits": (2, 3)}
    shapes |= {
        side + key: size for side in ("", "other ") for key, size in (("image", (1, 12, 12)), ("points", (4, 2)))
    }
    found = {key: torch.rand(count, *size).bfloat16().float() for key, size in shapes.items()}
    found |= {
        "classes": torch.randint(3, (count,)),
        "binary": torch.randint(2, (count,)),
        "tokens": torch.randint(3, (count, 2)),
    }
    for side in ("", "other "):
        found |= {
            f"{side}mask": torch.randint(2, (count, 3, 3)),
            f"{side}words": [f"a {n} b" for n in torch.randint(3, (count,)).tolist()],
        }
        found[f"{side}segments"] = torch.stack([torch.randint(2, (count, 2, 2)), torch.zeros(count, 2, 2).long()], -1)
    return found


def flat(name, value):
    if isinstance(value, dict):
        return {key: found for inner, item in value.items() for key, found in flat(f"{name}_{inner}", item).items()}
    return {name: value.item()} if value.numel() == 1 else {f"{name}_{i}": v for i, v in enumerate(value.tolist())}


def expected():
    data, values = columns(), {}
    for name, (make, *keys) in METRICS.items():
        (metric := make()).update(*(data[key] for key in keys))
        values |= flat(f"val_{name}", metric.compute())
    return pytest.approx(values, rel=1e-4, abs=1e-6)


def validate(shares, **flags):
    """`shares` are each rank's rows, as two batches."""
    data, (start, stop) = columns(), shares[rank()]
    spans = [slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)]
    given = [
        {key: column[span] for key, column in data.items()} | {"num_items": span.stop - span.start} for span in spans
    ]
    metrics = {"validate": {name: (make(), *keys) for name, (make, *keys) in METRICS.items()}}
    module = fulmen.Module(forward=lambda self, batch, stage: batch, net=mlp(), metrics=metrics)
    return trainer(**flags).validate(module, loader(given), verbose=False)[0]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "16-true"])
def test_on_one_rank(precision, said):
    assert (validate([(0, 48)], precision=precision), said["WARNING"]) == (expected(), [])


def on_two_ranks(shares):
    return validate(shares, **flags_for("ddp"))


@pytest.mark.parametrize("shares", [[(0, 31), (31, 48)], [(0, 48), (0, 0)], [(0, 0), (0, 48)]], ids=str)
def test_on_two_ranks_also_with_an_empty_one(shares):
    assert on_kept_ranks(on_two_ranks, shares) == [expected()] * 2


def test_a_long_sum_keeps_its_precision():
    def forward(self, batch, stage):
        return {"preds": batch, "target": batch + 1}

    module = fulmen.Module(forward=forward, net=mlp(), metrics={"validate": {"mae": tm.MeanAbsoluteError()}})
    assert trainer(precision="bf16-true").validate(module, loader([torch.zeros(1)] * 400), verbose=False) == [
        {"val_mae": 1}
    ]


def test_a_bootstrapped_training_metric_leaves_the_draws_alone():
    def run(metrics):
        module = fulmen.Module(forward=forward, net=torch.nn.Sequential(torch.nn.Dropout(), mlp()), metrics=metrics)
        trainer(max_epochs=1).fit(module, loader([torch.ones(8, 4)] * 3))
        return module.net[1][0].weight.tolist()

    def forward(self, batch, stage):
        return {"loss": (scores := self.net(batch)).mean(), "preds": scores, "target": scores.argmax(1)}

    assert run({"fit": wrappers.BootStrapper(accuracy())}) == run(None)
