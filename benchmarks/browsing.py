"""How long the command takes on many runs and on a long one, start-up included."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import loops
import torch
from paired import arguments, hardware, silence
from tabulate import tabulate
from workloads import WORKLOADS

import fulmen


def seconds_for(rounds, *words):
    def once():
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "fulmen", *words], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(rounds))


def main():
    rounds, workload = arguments(__doc__, rounds=3).parse_args().rounds, WORKLOADS["tiny"]
    silence()
    with tempfile.TemporaryDirectory() as name:
        folder, data = Path(name), fulmen.DataModule(torch.utils.data.TensorDataset(*workload.batch()))
        module = loops.module_for(workload, workload.network())
        fulmen.fit(module, data, run_dir=folder / "long", max_epochs=1, config={"number": 123456})
        for number in range(1000):
            status = shutil.copytree(folder / "long", folder / "many" / f"{number}") / "fulmen.json"
            status.write_text(status.read_text().replace('"number": 123456', f'"number": {number}'))
        rows = (f"{step},0,0.001,{value}\n" for step, value in enumerate(torch.rand(10**6).tolist()))
        (folder / "long/metrics.csv").write_text("step,epoch,lr_default,train_loss\n" + "".join(rows))
        table = [["ls, 1,000 runs", seconds_for(rounds, "ls", folder / "many")]]
        table += [["plot, a million rows", seconds_for(rounds, "plot", folder / "long", "--output", folder / "a.png")]]
    print(tabulate(table, ["", "seconds"], tablefmt="github", floatfmt=".2f"))
    print(f"\n{hardware()}; median of {rounds}")


if __name__ == "__main__":
    main()
