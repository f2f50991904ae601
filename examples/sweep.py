"""Six runs on scikit-learn's digits, each in a folder of its own. Compare them with `fulmen ls runs/sweep`."""

import itertools

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

import fulmen


def forward(self, batch, stage):
    images, labels = batch
    logits = self.net(images)
    return {"loss": F.cross_entropy(logits, labels), "preds": logits, "target": labels}


def main():
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    parts = random_split(TensorDataset(images.float() / 16, labels), [0.8, 0.2], torch.Generator().manual_seed(0))
    for width, lr in itertools.product((16, 128), (1e-3, 1e-2, 1e-1)):
        torch.manual_seed(0)
        module = fulmen.Module(
            forward=forward,
            net=nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)),
            optim={"type": "AdamW", "lr": lr},
            metrics={"validate": {"acc": MulticlassAccuracy(10, average="micro")}},
            hparams={"width": width},
        )
        options = {"on_change": "new", "seed": 0, "monitor": "val_loss", "max_epochs": 15, "devices": 1}
        result = fulmen.fit(module, fulmen.DataModule(*parts), run_dir="runs/sweep/digits", **options)
        print(f"{result.run_dir.name}: accuracy {result.metrics['val_acc']:.3f}")


if __name__ == "__main__":
    main()
