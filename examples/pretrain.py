"""Pretraining a byte-level transformer on a mixture of two sharded corpora: Python's library, and its help pages.

Kill it at any time and start it again: it ends with the same weights, and prints the same hash.
"""

import argparse
import hashlib
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from muon_transformer import LENGTH, Transformer

import fulmen


def rows_of(text):
    return [torch.tensor(list(text[at : at + LENGTH + 1])) for at in range(0, len(text) - LENGTH, LENGTH)]


def read_file(path):
    yield from rows_of(path.read_bytes())


def read_page(name):
    yield from rows_of(topics[name].encode())


def forward(self, text, stage):
    return {"loss": F.cross_entropy(self.net(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="20 steps")
    args = parser.parse_args()
    files, pages = sorted(Path(argparse.__file__).parent.glob("*.py")), sorted(topics)
    code, prose = (
        fulmen.Shards(items[2:], read, shuffle_buffer=512) for items, read in ((files, read_file), (pages, read_page))
    )
    data = fulmen.DataModule(
        fulmen.Mixture({"code": code, "prose": prose}, weights={"code": 3, "prose": 1}),
        val={"code": fulmen.Shards(files[:2], read_file), "prose": fulmen.Shards(pages[:2], read_page)},
        batch_size=16,
        eval_batch_size=64,
        steps_per_epoch=10 if args.quick else 100,
    )
    torch.manual_seed(0)
    module = fulmen.Module(forward=forward, net=Transformer(), optim={"type": "AdamW", "lr": 5e-3})
    options = {"max_epochs": 2 if args.quick else 5, "save_every": 3 if args.quick else 25, "devices": args.devices}
    result = fulmen.fit(module, data, run_dir="runs/pretrain" + "-quick" * args.quick, seed=0, **options)
    if result.trainer.is_global_zero:
        weights = torch.nn.utils.parameters_to_vector(module.parameters()).detach().cpu().numpy()
        print(f"nats a byte: code {result.metrics['val_loss/code']:.3f}, prose {result.metrics['val_loss/prose']:.3f}")
        print(f"hash of the weights: {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
