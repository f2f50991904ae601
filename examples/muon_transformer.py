"""A byte-level transformer with Muon for its matrices and AdamW for the rest, on one device, DDP or FSDP2.

It learns Python's built-in help pages, which need no download.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.utils.data import TensorDataset

import fulmen

WIDTH, LENGTH = 128, 64
OPTIM = {
    "matrices": {"optimizer": {"type": "Muon", "lr": 0.02}, "modules": r"net\.blocks", "ndim": 2},
    "rest": {"optimizer": {"type": "AdamW", "lr": 5e-3}},
}


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True) for _ in range(3)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text):
        x = self.bytes(text) + self.places(torch.arange(LENGTH, device=text.device))
        for block in self.blocks:
            x = block(x, nn.Transformer.generate_square_subsequent_mask(LENGTH, text.device), is_causal=True)
        return self.head(x)


def forward(self, batch, stage):
    (text,) = batch
    return {"loss": F.cross_entropy(self.net(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--strategy", choices=["auto", "ddp", "fsdp"], default="auto")
    parser.add_argument("--quick", action="store_true", help="5 steps")
    args = parser.parse_args()
    rows = torch.tensor(list("\n".join(dict.fromkeys(topics.values())).encode())).unfold(0, LENGTH + 1, LENGTH)
    data = fulmen.DataModule(TensorDataset(rows[64:]), TensorDataset(rows[:64]), batch_size=32 // args.devices)

    torch.manual_seed(0)
    result = fulmen.fit(
        fulmen.Module(forward=forward, net=Transformer(), optim=OPTIM),
        data,
        run_dir=f"runs/muon-{args.strategy}-{args.devices}{'-quick' * args.quick}",
        seed=0,
        max_steps=5 if args.quick else 300,
        val_check_interval=5 if args.quick else 50,
        check_val_every_n_epoch=None,
        gradient_clip_val=1.0,
        devices=args.devices,
        strategy=ModelParallelStrategy(args.devices, 1) if args.strategy == "fsdp" else args.strategy,
    )
    if result.trainer.is_global_zero:
        print(f"validation loss {result.metrics['val_loss']:.4f} nats a byte")


if __name__ == "__main__":
    main()
