"""What a GlobalLoss costs in time and saves in memory, against an ordinary loss on the same micro-batches."""

import os
from dataclasses import replace
from functools import partial

import loops
import torch
import torch.nn.functional as F
from paired import arguments, free_port, hardware, ratio, silence
from scaling import compare, in_new_processes
from tabulate import tabulate
from torch import nn
from workloads import WORKLOADS, Workload, transformer

import fulmen
from fulmen._support.memory import PeakTracker


def encoder():
    return nn.Sequential(*transformer()[:-2], nn.Flatten(), nn.Linear(32 * 192, 64))


def sentences(count):
    return lambda: (torch.randint(1000, (count, 32)), torch.zeros(count))


def contrastive(features):
    a, b = F.normalize(features).chunk(2, dim=1)
    return F.cross_entropy(10 * a @ b.T, torch.arange(len(a), device=a.device))


def ordinary(self, batch, stage):
    return {"loss": contrastive(self.net(batch[0]))}


def whole_batch(self, batch, stage):
    return {"loss": fulmen.GlobalLoss(contrastive, self.net(batch[0]))}


TIMED = [Workload("transformer, 8x32 tokens", encoder, sentences(8), 16), replace(WORKLOADS["conv"], steps=32)]
LOOPS = {one.__name__: partial(loops.with_fulmen, keywords={"forward": one}) for one in (ordinary, whole_batch)}


def time_ratios(accumulation, device, rounds, **flags):
    timed = [compare(LOOPS, replace(one, accumulation=accumulation), device, rounds, **flags) for one in TIMED]
    return [ratio(times, "whole_batch", "ordinary") for times in timed]


def on_rank(rank, port, rounds):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    silence()
    torch.set_num_threads(1)
    return time_ratios(1, "cpu", rounds, strategy="ddp", devices=2)


def peak_megabytes(count, micro_batch_size, device):
    net, data = encoder().to(device), torch.utils.data.DataLoader([sentences(count)()] * 2, batch_size=None)
    with PeakTracker() as tracker:
        loops.with_fulmen(TIMED[0], net, data, {"forward": whole_batch, "micro_batch_size": micro_batch_size})
    return tracker.peak / 2**20


def main():
    args = arguments(__doc__, rounds=15).parse_args()
    silence()
    table = [[f"{count} micro-batch(es)", *time_ratios(count, args.device, args.rounds)] for count in (8, 1)]
    port = free_port()
    table.append(
        ["1 on each of two CPU ranks", *in_new_processes(on_rank, [(n, port, args.rounds) for n in (0, 1)])[0]]
    )
    print(tabulate(table, ["time / ordinary", *(one.title for one in TIMED)], tablefmt="github", floatfmt=".2f"), "\n")
    table = [[count, *(peak_megabytes(8 * count, size, args.device) for size in (8, None))] for count in (2, 8, 32)]
    print(tabulate(table, ["micro-batches of 8", "peak, MB", "in one pass"], tablefmt="github", floatfmt=".0f"))
    print(f"\n{hardware(args.device)}; median of {args.rounds} paired rounds")


if __name__ == "__main__":
    main()
