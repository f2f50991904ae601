"""An MLP 256-128-100 on Fashion-MNIST. The data set's README lists a test accuracy of 0.8833 for it."""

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


def main():
    args = fashion_data.arguments(__doc__, "fashion").parse_args()
    train, test = (TensorDataset(*fashion_data.load(args, split)) for split in ("train", "t10k"))

    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()),
        *(nn.Linear(128, 100), nn.ReLU(), nn.Linear(100, 10)),
    )
    module = fulmen.Module(
        forward=forward,
        net=net,
        optim={"optimizer": {"type": "AdamW", "lr": 2e-3, "weight_decay": 0.05}, "scheduler": {"warmup": 0.05}},
        metrics={"test": {"acc": MulticlassAccuracy(10, average="micro")}},
    )
    data = fulmen.DataModule(train, test=test, batch_size=256 // args.devices)  # The same batches on any devices.
    run_dir = args.out / f"on-{args.devices}"
    result = fulmen.fit(module, data, run_dir=run_dir, seed=0, max_epochs=2 if args.quick else 15, devices=args.devices)
    (scores,) = result.trainer.test(module, data, verbose=False)
    print(f"test accuracy {scores['test_acc']:.4f}")


if __name__ == "__main__":
    main()
