"""What must not grow: a step over a long run, start-up per tensor, an update with the data seen, and the import."""

import compileall
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import lightning
import loops
import psutil
import torch
from paired import hardware, in_turns, ratio, silence
from tabulate import tabulate
from torch.utils.data import TensorDataset
from workloads import WORKLOADS, mlp

import fulmen

TINY, STRETCH = WORKLOADS["tiny"], 1000
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Paced(lightning.Callback):
    """Times each batch against a plain loop's beside it, so that the machine's drift cancels."""

    def __init__(self):
        self.net, self.ratios, self.megabytes, self.ended = TINY.fresh_network("cpu"), [], [], time.perf_counter()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        started = time.perf_counter()
        loops.loss_of(self.net, batch).backward()
        ours, self.ended = started - self.ended, time.perf_counter()
        self.ratios.append(ours / (self.ended - started))
        if batch_idx % STRETCH == 0:
            self.megabytes.append(psutil.Process().memory_info().rss / 2**20)


def long_run(steps=50_000):
    paced, data = Paced(), fulmen.DataModule(TensorDataset(*TINY.batch()), steps_per_epoch=steps)
    with tempfile.TemporaryDirectory() as folder:
        fulmen.fit(loops.module_for(TINY, TINY.network()), data, run_dir=folder, max_epochs=1, callbacks=paced, **QUIET)
    early, late = (statistics.median(paced.ratios[at:][: 2 * STRETCH]) for at in (STRETCH, -2 * STRETCH))
    yield f"a step of `fit` after {steps:,} steps / after {STRETCH:,}", late / early
    yield "memory gained in between, MB", paced.megabytes[-1] - paced.megabytes[1]


def start_up(tensors):
    net = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(tensors // 2)))
    entry = {"optimizer": {"type": "AdamW", "exclude_bias_norm": True}, "groups": [{"include": "1.weight", "lr": 0.1}]}
    data = torch.utils.data.DataLoader([(torch.zeros(2), 0)])
    clock = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: ended.append(time.perf_counter()))
    started, ended = time.perf_counter(), []
    module = loops.module_for(TINY, net, optim={"some": {**entry, "modules": r"net\.1"}, "rest": entry})
    with tempfile.TemporaryDirectory() as folder:
        fulmen.fit(module, data, run_dir=folder, max_steps=1, callbacks=clock, **QUIET)
    return ended[0] - started


def one_update(folder, memory_size, samples):
    options = {"memory_size": memory_size, "batch_size": 128, "max_epochs": 1, "logger": False, **QUIET}
    previous = folder if Path(folder, "current.json").exists() else None
    with tempfile.TemporaryDirectory() as scratch:
        folders = {"input_state_folder": previous, "output_state_folder": scratch if previous else folder}
        updater = fulmen.ModelUpdater(loops.module_for(TINY, mlp(784, 10)), **folders, **options)
        dataset = TensorDataset(torch.randn(samples, 784), torch.randint(10, (samples,)))
        started = time.perf_counter()
        updater.update(dataset)
        return time.perf_counter() - started


def updates():
    cases = {"base": (2000, 20_000), "data seen": (2000, 200_000), "`memory_size`": (20_000, 20_000)}
    with tempfile.TemporaryDirectory() as root:
        contenders, peaks = {}, {}
        for number, (name, (memory_size, seen)) in enumerate(cases.items()):
            one_update(f"{root}/{number}", memory_size, seen)
            contenders[name] = partial(one_update, f"{root}/{number}", memory_size, 2000)
            tracemalloc.start()
            contenders[name]()
            peaks[name] = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        times = in_turns(contenders, 5)
    for name in list(cases)[1:]:
        yield f"an update at 10 times the {name}: time", ratio(times, name, "base")
        yield f"an update at 10 times the {name}: Python's peak memory", peaks[name] / peaks["base"]


def import_seconds():
    compileall.compile_dir(Path(fulmen.__file__).parent, quiet=1)  # As an install does.
    code = "import lightning, time; t = time.perf_counter(); from fulmen import *; print(time.perf_counter() - t)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def main():
    silence()
    times = in_turns({tensors: partial(start_up, tensors) for tensors in (1000, 10_000)}, 3)
    rows = [
        *long_run(),
        ("start-up to the end of `fit`'s first step, 10,000 tensors / 1,000", ratio(times, 10_000, 1000)),
        ("`from fulmen import *` after Lightning, s", import_seconds()),
        *updates(),
    ]
    print(tabulate(rows, tablefmt="github", floatfmt=".2f"), f"\n\n{hardware()}")


if __name__ == "__main__":
    main()
