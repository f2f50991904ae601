"""What `fit` and each callback add to a step of the bare Module, on the 784-input MLP."""

import copy
from functools import partial

import loops
import torch
import torch.nn.functional as F
from paired import arguments, hardware, in_turns, ratio, silence, time_once
from tabulate import tabulate
from workloads import WORKLOADS

from fulmen import callbacks as cb

CALLBACKS = {
    "`OnlineProbe`": lambda: cb.OnlineProbe("probe", "logits", "labels", torch.nn.Linear(10, 10)),
    "`OnlineKNN`": lambda: cb.OnlineKNN("knn", "logits", "labels"),
    "`RankMe`, without validation": lambda: cb.RankMe("rank", "logits"),
    "`GradientNorm`": cb.GradientNorm,
    "`Throughput`": cb.Throughput,
    "`PredictionWriter`": lambda: cb.PredictionWriter("logits", "unused"),
    "`EMA`": lambda: cb.EMA("net", "teacher"),
    "`Unfreeze`, once it has": lambda: cb.Unfreeze("net", step=1),
    "`WeightDecaySchedule`": lambda: cb.WeightDecaySchedule(0.01, 0.1),
    "`RestoreBest`": lambda: cb.RestoreBest("train_loss"),
    "`Listeners`": lambda: cb.Listeners([]),
    "`ReportMetrics`": lambda: cb.ReportMetrics(len),
}


def forward(self, batch, stage):
    logits = self.net(batch[0])
    return {"loss": F.cross_entropy(logits, batch[1]), "logits": logits, "labels": batch[1]}


def with_callback(make, workload, net, data):
    keywords = {"forward": forward, "teacher": copy.deepcopy(net).requires_grad_(False)}
    loops.with_fulmen(workload, net, data, keywords, callbacks=[make()] if make else [])


def main():
    args = arguments(__doc__, rounds=31).parse_args()
    silence()
    workload, bare = WORKLOADS["mlp"], partial(with_callback, None)
    pairs = {"nothing (the noise)": (bare, bare), "`fit`, with all its safety": (loops.with_fit, loops.with_fulmen)}
    pairs |= {name: (partial(with_callback, make), bare) for name, make in CALLBACKS.items()}
    batches, rows = workload.batches(args.device), []
    for name, pair in pairs.items():
        timed = {index: partial(time_once, loop, workload, batches, args.device) for index, loop in enumerate(pair)}
        rows.append([name, ratio(in_turns(timed, args.rounds), 0, 1)])
    print(tabulate(rows, ["added", "time of a step / without"], tablefmt="github", floatfmt=".2f"))
    print(f"\n{hardware(args.device)}; median of {args.rounds} paired rounds")


if __name__ == "__main__":
    main()
