"""fulmen's time per batch as a share of each other loop's. Below 1, fulmen is faster."""

import statistics
from functools import partial

import hugging_face
import loops
from paired import arguments, hardware, in_turns, ratio, silence, time_once
from tabulate import tabulate
from workloads import WORKLOADS

LOOPS = {
    "fulmen": loops.with_fulmen,
    "Lightning": loops.with_lightning,
    "Lightning, fused": partial(loops.with_lightning, fused=True),
    "HF Trainer": hugging_face.with_trainer,
    "Accelerate": hugging_face.with_accelerate,
    "plain loop": loops.plain_loop,
    "plain loop, fused": partial(loops.plain_loop, fused=True),
}


def main():
    parser = arguments(__doc__, rounds=15)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    silence()
    table, peers = [], list(LOOPS)[1:]
    for workload in map(WORKLOADS.get, args.workloads):
        batches = workload.batches(args.device)
        contenders = {name: partial(time_once, loop, workload, batches, args.device) for name, loop in LOOPS.items()}
        times = in_turns(contenders, args.rounds)
        ratios = [ratio(times, "fulmen", peer) for peer in peers]
        table.append([workload.title, statistics.median(times["fulmen"]) * 1e3, *ratios])
    print(tabulate(table, ["workload", "fulmen, ms", *peers], tablefmt="github", floatfmt=".2f"))
    print(f"\n{hardware(args.device)}; median of {args.rounds} paired rounds")


if __name__ == "__main__":
    main()
