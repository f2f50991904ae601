"""What micro-batches cost and save in one process, and two ranks against Lightning's automatic optimization."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import loops
import torch
from paired import arguments, free_port, hardware, in_turns, ratio, silence, time_once
from tabulate import tabulate
from workloads import WORKLOADS, mlp

from fulmen._support.memory import PeakTracker

AUTO = partial(loops.with_fulmen, keywords={"micro_batch_size": "auto"})


def in_new_processes(function, arguments):
    with ProcessPoolExecutor(len(arguments), multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, *zip(*arguments, strict=True)))


def extra_memory(micro_batch_size, device):
    net = mlp(64, *[512] * 6, 10).to(device)
    data = [(torch.randn(32768, 64), torch.randint(10, (32768,)))]
    loader = torch.utils.data.DataLoader(data, batch_size=None)
    with PeakTracker() as tracker:  # A process's resident size would count what the allocator keeps, too.
        loops.with_fulmen(WORKLOADS["mlp"], net, loader, {"micro_batch_size": micro_batch_size})
    return tracker.peak / 2**20


def compare(contenders, workload, device, rounds, **flags):
    batches = workload.batches(device)
    timed = {name: partial(time_once, loop, workload, batches, device, **flags) for name, loop in contenders.items()}
    return in_turns(timed, rounds)


def on_rank(rank, port, rounds):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    silence()
    torch.set_num_threads(1)
    contenders = {"fulmen": loops.with_fulmen, "auto": AUTO, "Lightning": loops.with_lightning}
    return compare(contenders, replace(WORKLOADS["mlp"], accumulation=4), "cpu", rounds, strategy="ddp", devices=2)


def main():
    args = arguments(__doc__, rounds=41).parse_args()
    silence()
    rows = []
    for accumulation in (1, 4):
        workload = replace(WORKLOADS["mlp"], accumulation=accumulation)
        times = compare({"fulmen": loops.with_fulmen, "auto": AUTO}, workload, args.device, args.rounds)
        rows.append([f'one process, accumulation {accumulation}: "auto" / none', ratio(times, "auto", "fulmen")])
    port = free_port()
    times = in_new_processes(on_rank, [(rank, port, args.rounds) for rank in range(2)])[0]
    rows.append(['two CPU ranks, accumulation 4: "auto" / none', ratio(times, "auto", "fulmen")])
    rows.append(["two CPU ranks, accumulation 4: fulmen / Lightning", ratio(times, "fulmen", "Lightning")])
    print(tabulate(rows, [WORKLOADS["mlp"].title, "time ratio"], tablefmt="github", floatfmt=".3f"), end="\n\n")

    sizes = [None, 8192, 2048, 512]
    rows = [[size or "none", extra_memory(size, args.device)] for size in sizes]
    print(
        tabulate(
            rows,
            ["micro-batch of a batch of 32,768", "peak of the step's tensors, MB"],
            tablefmt="github",
            floatfmt=".0f",
        )
    )
    print(f"\n{hardware(args.device)}; median of {args.rounds} paired rounds")


if __name__ == "__main__":
    main()
