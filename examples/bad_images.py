"""Three of Fashion-MNIST's images are corrupted here. The run's own records lead from its curve to each of them."""

import fashion_data
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import fulmen


def forward(self, batch, stage):
    images, labels = batch
    return {"loss": F.cross_entropy(self.net(images), labels)}


def build():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    return fulmen.Module(forward=forward, net=net, optim={"type": "AdamW", "lr": 2e-3})


def main():
    args = fashion_data.arguments(__doc__, "bad-images", devices=False).parse_args()
    images, labels = fashion_data.load(args, "train")
    images[123, 0, 14, 14] = torch.nan  # A pixel that a decoder could not read.
    images[[456, 789]] *= -255  # Two images with another sign and scale.
    data = fulmen.DataModule(TensorDataset(images, labels), batch_size=64)
    fulmen.fit(build(), data, run_dir=args.out, max_epochs=2, devices=1, log_every_n_steps=1)

    run = fulmen.Run(args.out)
    print(run.incidents[0])
    found = set(run.incidents[0].blamed)

    applied = run.updates[~run.updates.skipped]
    for step in applied.step[applied.loss.argsort()[-3:]]:
        found.update(fulmen.explain(build(), data, run_dir=args.out, step=step).blamed)
    print("to blame:", *sorted(found))


if __name__ == "__main__":
    main()
