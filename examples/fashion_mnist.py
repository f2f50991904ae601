"""An MLP with dropout and BatchNorm on Fashion-MNIST, whose weights do not depend on the number of devices.

Stop it whenever you like, and start it again with other --devices: it prints the hash of an unbroken run.
"""

import os
import re

import fashion_data
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import fulmen


def forward(self, batch, stage):
    images, labels = batch
    logits = self.net(images)
    return {"loss": F.cross_entropy(logits, labels, label_smoothing=0.1), "preds": logits, "target": labels}


def block(inputs, outputs):
    return nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.1)


def main():
    os.environ["OMP_NUM_THREADS"] = "1"  # Launchers would choose it by the number of ranks, and it changes rounding.
    torch.set_num_threads(1)
    args = fashion_data.arguments(__doc__, "fashion").parse_args()
    train, test = (TensorDataset(*fashion_data.load(args, split)) for split in ("train", "t10k"))

    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), *block(784, 256), *block(256, 128), *block(128, 100), nn.Linear(100, 10))
    module = fulmen.Module(
        forward=forward,
        net=net,
        optim={"optimizer": {"type": "AdamW", "lr": 2e-3, "weight_decay": 0.05}, "scheduler": {"warmup": 0.05}},
        metrics={"test": {"acc": MulticlassAccuracy(10, average="micro")}},
    )
    data = fulmen.DataModule(train, test=test, global_batch_size=256, batch_size=64)
    options = {"max_epochs": 2 if args.quick else 15, "devices": args.devices, "deterministic": True}
    result = fulmen.fit(module, data, run_dir=args.out, seed=0, **options)
    (scores,) = result.trainer.test(module, data, verbose=False)
    if result.trainer.is_global_zero:
        print(f"test accuracy {scores['test_acc']:.4f}")
        print(re.search(r"hash of the weights.*\)", (args.out / "summary.md").read_text())[0].replace(" |", ":"))


if __name__ == "__main__":
    main()
