"""Each rank's peak host memory under FSDP2, for a Llama of 1 GB that is built on the meta device.

The ranks are CPU processes, so their shards count as host memory too. Plain SGD adds no state to them.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from tabulate import tabulate
from transformers import LlamaConfig, LlamaForCausalLM

import fulmen

CONFIG = LlamaConfig(
    vocab_size=4096, hidden_size=1024, intermediate_size=2816, num_hidden_layers=19, num_attention_heads=8
)
STARTS = {"from scratch": ("scratch", 1), "pretrained": ("tuned", 1), "resumed": ("tuned", 2)}


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


class Peaks(lightning.Callback):
    """Notes the peak of each stage, above what the process had before it built the model."""

    def __init__(self):
        self.before, self.found = megabytes("VmRSS"), {}
        self.end_stage(None)

    def end_stage(self, name):
        self.found[name] = max(self.found.get(name, 0), megabytes("VmHWM") - self.before)
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.

    def on_train_start(self, trainer, _):
        def save_checkpoint(*args, **kwargs):
            self.end_stage("training")
            save(*args, **kwargs)
            self.end_stage("saving")

        self.end_stage("comparing")
        save, trainer.save_checkpoint = trainer.save_checkpoint, save_checkpoint

    def on_fit_start(self, *_):
        self.end_stage("building")

    def on_train_end(self, *_):
        self.end_stage("comparing")


def forward(self, batch, stage):
    return self.model(input_ids=batch, labels=batch, use_cache=False)


def on_one_rank(start):
    (run_dir, steps), peaks, ranks = STARTS[start], Peaks(), int(os.environ["WORLD_SIZE"])
    with torch.device("meta"):
        model = LlamaForCausalLM(CONFIG)
    if run_dir == "tuned":
        fulmen.load_pretrained(model, "scratch/model.safetensors")
    module = fulmen.Module(
        forward=forward, model=model, optim={"optimizer": {"type": "SGD", "lr": 0.01}, "scheduler": None}
    )
    data = fulmen.DataModule(torch.arange(256).view(32, 8).unbind(), batch_size=1)
    options = {"strategy": ModelParallelStrategy(ranks, 1), "accelerator": "cpu", "sharded_checkpoints": True}
    fulmen.fit(module, data, run_dir=run_dir, seed=0, max_steps=steps, callbacks=[peaks], **options)
    peaks.end_stage("export")
    Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(peaks.found))


def main(all_ranks):
    rows, stages = [], ("building", "training", "saving", "comparing", "export")
    for ranks in all_ranks:
        with tempfile.TemporaryDirectory() as folder:
            for start in STARTS:
                launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
                # Without this, malloc would keep freed tensors' memory, and the figures would show its habits.
                environment = os.environ | {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
                command = [*launcher, "--local-addr=127.0.0.1", Path(__file__).resolve(), "--as-rank", start]
                subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
                first, *others = (json.loads(Path(folder, f"rank-{n}.json").read_text()) for n in range(ranks))
                peaks = [f"{first[stage]:.0f} / {max(one[stage] for one in others):.0f}" for stage in stages]
                rows.append([ranks, start, *peaks])
            size = Path(folder, "scratch/model.safetensors").stat().st_size / 1e6
    print(f"The model has {size:.0f} MB. Peak MB of rank 0 / of any other rank:")
    print(tabulate(rows, ["ranks", "run", *stages], "github"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--as-rank", choices=STARTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    on_one_rank(arguments.as_rank) if arguments.as_rank else main(arguments.ranks)
