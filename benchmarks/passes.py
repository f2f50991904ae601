"""What global_batch_size costs on two CPU ranks, against the same batch by accumulate_grad_batches."""

import os
import time
from functools import partial

import lightning
import loops
import torch
from paired import arguments, free_port, hardware, in_turns, ratio, silence
from scaling import in_new_processes
from tabulate import tabulate
from torch.utils.data import TensorDataset
from workloads import WORKLOADS

import fulmen

WORKLOAD, WARM_UP, BATCHES = WORKLOADS["transformer"], 1, 8  # Updates before the clock starts; timed on a rank.


class Clock(fulmen.callbacks.Callback):
    def on_after_update(self, context, update):
        self.times = [*getattr(self, "times", ()), time.perf_counter()]


def forward(self, batch, stage):
    return {"loss": loops.loss_of(self.net, (batch[0], batch[1].flatten()))}


def seconds(count, in_passes, deterministic=False):
    """`count`: batches or passes of a rank in one update."""
    module, clock = loops.module_for(WORKLOAD, WORKLOAD.fresh_network("cpu"), forward=forward), Clock()
    rows = TensorDataset(*torch.randint(1000, (2, 16 * (BATCHES + WARM_UP * count), 32)))
    flags = {"accumulate_grad_batches": 1 if in_passes else count, "deterministic": deterministic, "devices": 2}
    trainer = lightning.Trainer(**loops.trainer_flags(WORKLOAD, module) | loops.BARE | flags, callbacks=clock)
    trainer.fit(module, fulmen.DataModule(rows, batch_size=8, global_batch_size=16 * count if in_passes else None))
    return clock.times[-1] - clock.times[WARM_UP - 1]


def on_rank(rank, port, rounds):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    silence()
    torch.set_num_threads(1)
    # torch's deterministic mode has a cost of its own, so fixed-order sums are compared with accumulation in that mode.
    table, settings = [], {"plain": [False], "passes": [True], "deterministic": [False, True], "fixed": [True, True]}
    for count in (4, 1):
        times = in_turns({name: partial(seconds, count, *given) for name, given in settings.items()}, rounds)
        table.append([count, ratio(times, "passes", "plain"), ratio(times, "fixed", "deterministic")])
    return table


def main():
    rounds, port = arguments(__doc__, rounds=15).parse_args().rounds, free_port()
    torch.set_num_threads(1)
    table = in_new_processes(on_rank, [(rank, port, rounds) for rank in (0, 1)])[0]
    print(tabulate(table, ["passes on each rank", "time ratio", "deterministic"], tablefmt="github", floatfmt=".2f"))
    print(f"\n{hardware()}; median of {rounds} paired rounds")


if __name__ == "__main__":
    main()
