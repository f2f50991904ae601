"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence) as tensors, for the examples that use it."""

import argparse
import gzip
import sys
import urllib.request
from pathlib import Path

import torch

OFFICIAL = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def arguments(description, name, devices=True):
    parser = argparse.ArgumentParser(description=description)
    default = DEBIAN if DEBIAN.is_dir() else Path("data/fashion-mnist")
    parser.add_argument("--data", type=Path, default=default, help="folder of the four .gz files; filled if empty")
    parser.add_argument("--quick", action="store_true", help="a few seconds on little data")
    out = Path("runs", name + "-quick" * ("--quick" in sys.argv))
    parser.add_argument("--out", type=Path, default=out, help="a finished run there is not repeated")
    if devices:
        parser.add_argument("--devices", type=int, default=1)
    return parser


def read(path, header_bytes):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with urllib.request.urlopen(f"{OFFICIAL}/{path.name}", timeout=60) as response:
                path.write_bytes(response.read())
        except OSError as error:
            raise SystemExit(f"Could not download {path.name} ({error}). Pass a folder that has it: --data") from error
    return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8)[header_bytes:]


def load(args, split):
    """Images of 1x28x28 in [0, 1], and labels, for "train" or "t10k"."""
    images = read(args.data / f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)
    labels = read(args.data / f"{split}-labels-idx1-ubyte.gz", 8).long()
    count = 1000 if args.quick else None
    return images[:count] / 255, labels[:count]
