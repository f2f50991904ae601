"""How long training stalls for a 600 MB checkpoint, and how much host memory that takes."""

import multiprocessing
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import lightning
import loops
import psutil
import torch
from paired import arguments, hardware, in_turns, silence
from tabulate import tabulate
from workloads import WORKLOADS, mlp

import fulmen

WRITERS = {
    "Lightning": list,
    "background": lambda: [fulmen.CheckpointWriter()],
    "blocking": lambda: [fulmen.CheckpointWriter(blocking=True)],
}


class Save(lightning.Callback):
    def __init__(self, path):
        self.path, self.process = path, psutil.Process()

    def on_train_end(self, trainer, module):
        self.before = self.peak = self.process.memory_info().rss
        threading.Thread(target=self.watch, daemon=True).start()
        started = time.perf_counter()
        trainer.save_checkpoint(self.path)
        self.stall = time.perf_counter() - started

    def watch(self):
        while True:
            self.peak = max(self.peak, self.process.memory_info().rss)
            time.sleep(0.005)


def save_once(writer, device):
    silence()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        save, net = Save(Path(folder, "a.ckpt")), mlp(*[2236] * 11).to(device)  # 50 M weights, and AdamW's moments.
        data = torch.utils.data.DataLoader([(torch.randn(2236), 0)])
        loops.with_fulmen(WORKLOADS["mlp"], net, data, callbacks=[save], plugins=WRITERS[writer]())
        return save.stall, (save.peak - save.before) / save.path.stat().st_size


def in_a_new_process(writer, device):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(save_once, writer, device).result()


def main():
    args = arguments(__doc__, rounds=3).parse_args()
    found = in_turns({name: partial(in_a_new_process, name, args.device) for name in WRITERS}, args.rounds)
    rows = [
        [
            name,
            statistics.median(stall for stall, _ in results),
            statistics.median(mine[0] / theirs[0] for mine, theirs in zip(results, found["Lightning"], strict=True)),
            max(memory for _, memory in results),
        ]
        for name, results in found.items()
    ]
    print(tabulate(rows, ["writer", "stall, s", "of Lightning's", "extra memory / size"], "github", floatfmt=".2f"))
    print(f"\n{hardware(args.device)}; {args.rounds} rounds")


if __name__ == "__main__":
    main()
