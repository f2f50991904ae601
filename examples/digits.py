"""Train a small convolutional classifier on scikit-learn's 8x8 digits, which need no download.

Kill it at any moment and start it again: it goes on, and prints the very same figures.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import fulmen


def forward(self, batch, stage):
    images, labels = batch
    logits = self.net(images)
    return {"loss": F.cross_entropy(logits, labels), "preds": logits, "target": labels}


def main():
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16).float().unsqueeze(1), torch.tensor(digits.target)
    splits = train_test_split(range(len(labels)), test_size=0.25, stratify=labels, random_state=0)
    train, held_out = (TensorDataset(images[rows], labels[rows]) for rows in splits)

    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.3), nn.Linear(1024, 10)),
    )
    module = fulmen.Module(
        forward=forward,
        net=net,
        optim={"optimizer": {"type": "AdamW", "lr": 3e-3}, "scheduler": {"warmup": 0.05}},
        metrics={"validate": {"acc": MulticlassAccuracy(10, average="micro")}},
    )
    data = fulmen.DataModule(train, held_out, batch_size=32)
    result = fulmen.fit(module, data, run_dir="runs/digits", seed=0, max_epochs=15, devices=1, log_every_n_steps=20)
    print(f"held-out accuracy {result.metrics['val_acc']:.4f}, loss {result.metrics['val_loss']:.10f}")


if __name__ == "__main__":
    main()
