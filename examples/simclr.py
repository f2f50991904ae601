"""SimCLR on Fashion-MNIST. The encoder sees no label; a probe and kNN tell what its features are worth."""

import fashion_data
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import fulmen
from fulmen.callbacks import OnlineKNN, OnlineProbe, RankMe


def augment(images):
    """A random crop, flip, contrast and brightness for each image."""
    zoom, flip, x, y, gamma, gain = torch.rand(6, len(images), device=images.device)
    zoom, zero = 0.6 + 0.4 * zoom, torch.zeros_like(zoom)
    affine = [zoom * (flip - 0.5).sign(), zero, (2 * x - 1) * (1 - zoom), zero, zoom, (2 * y - 1) * (1 - zoom)]
    grid = F.affine_grid(torch.stack(affine, 1).view(-1, 2, 3), images.shape, align_corners=False)
    crops = F.grid_sample(images, grid, align_corners=False)
    return crops ** (0.6 + gamma.view(-1, 1, 1, 1)) * (0.6 + 0.8 * gain.view(-1, 1, 1, 1))


def nt_xent(first, second):
    """Each view must find its partner among all views of the batch."""
    views = torch.cat([first, second])
    similarities = (views @ views.T / 0.2).fill_diagonal_(-torch.inf)
    return F.cross_entropy(similarities, torch.arange(len(views), device=views.device).roll(len(first)))


def forward(self, batch, stage):
    images, labels = batch
    if stage != "fit":
        return {"features": self.encoder(images), "labels": labels}
    features = self.encoder(augment(images.repeat(2, 1, 1, 1)))
    loss = fulmen.GlobalLoss(nt_xent, *F.normalize(self.projector(features)).chunk(2))
    return {"loss": loss, "features": features[: len(images)], "labels": labels}


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def run(args, name, optim, epochs):
    torch.manual_seed(0)
    encoder = nn.Sequential(block(1, 32), block(32, 64), block(64, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    projector = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 64))
    settings = {"optim": optim, "micro_batch_size": args.micro_batch_size}
    module = fulmen.Module(forward=forward, encoder=encoder, projector=projector, **settings)
    watchers = [
        OnlineProbe("probe", "features", "labels", nn.Linear(128, 10), optim={"type": "AdamW", "lr": 0.02}),
        OnlineKNN("knn", "features", "labels", queue_length=10_000, k=20),
        RankMe("rank", "features"),
    ]
    train, test = (TensorDataset(*fashion_data.load(args, split)) for split in ("train", "t10k"))
    data = fulmen.DataModule(train, test, batch_size=256 // args.devices, drop_last=True)
    options = {"seed": 0, "max_epochs": epochs, "devices": args.devices, "callbacks": watchers}
    found = fulmen.fit(module, data, run_dir=args.out / name, **options).metrics
    return f"{name}: probe {found['val_probe_acc']:.4f}, kNN {found['val_knn_acc']:.4f}, rank {found['val_rank']:.1f}"


if __name__ == "__main__":
    parser = fashion_data.arguments(__doc__, "simclr")
    parser.add_argument("--micro-batch-size", type=int, help="the loss still sees all 256 images")
    args = parser.parse_args()
    epochs = 1 if args.quick else 8
    untrained = run(args, "untrained", None, epochs)
    print(untrained, run(args, "trained", {"type": "AdamW", "lr": 5e-3}, epochs), sep="\n")
