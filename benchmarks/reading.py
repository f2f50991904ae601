"""What a sample costs, how Shards scale, what a resume costs, and how soon a very large dataset gives a batch."""

import gzip
import itertools
import json
import os
import random
import statistics
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from paired import arguments, free_port, hardware, in_turns, ratio, silence
from scaling import in_new_processes
from tabulate import tabulate

import fulmen


def write_corpus(folder, shards=16, documents=1000):
    chance = random.Random(0)
    for number in range(shards):
        lines = (json.dumps({"text": " ".join(map(str, chance.choices(range(9999), k=800)))}) for _ in range(documents))
        Path(folder, f"{number:02}.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode(), 1))
    return sorted(Path(folder).iterdir())


def read(path):
    with gzip.open(path, "rt") as file:
        for line in file:
            yield torch.tensor([int(word) for word in json.loads(line)["text"].split()])


def read_steadily(path):
    """Busy for 0.3 ms a sample by the clock, so a shared machine's changing speed does not show."""
    for _ in range(384):
        end = time.perf_counter() + 3e-4
        while time.perf_counter() < end:
            pass
        yield torch.zeros(800, dtype=torch.long)


def loader_of(files, workers=0, ranks=1, read=read):
    data = fulmen.DataModule(fulmen.Shards(files, read, shuffle_buffer=100), batch_size=64, num_workers=workers, seed=0)
    if ranks > 1:  # All that a loader asks of a Trainer.
        data.trainer = SimpleNamespace(
            distributed_sampler_kwargs={"rank": dist.get_rank(), "num_replicas": ranks},
            world_size=ranks,
            current_epoch=0,
            strategy=SimpleNamespace(root_device=torch.device("cpu")),
            state=SimpleNamespace(status="initializing"),
        )
    return data.train_dataloader()


def seconds_for_epoch(*options):
    loader, started = loader_of(*options), time.perf_counter()
    sum(1 for _ in loader)
    return time.perf_counter() - started


def on_rank(rank, port, files, rounds):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=2)

    def until_both_end(own, ranks, read):
        started = time.perf_counter()
        if own:
            seconds_for_epoch(own, 0, ranks, read)
        dist.barrier()
        return time.perf_counter() - started

    shares, table = {"one": ([] if rank else files, 1), "apart": (files[rank::2], 1), "two": (files, 2)}, []
    for name, reader in {"JSON Lines": read, "0.3 ms a sample": read_steadily}.items():
        times = in_turns({key: partial(until_both_end, *share, reader) for key, share in shares.items()}, rounds)
        table.append([f"{name}: two ranks / one", ratio(times, "one", "two")])
        table.append([f"{name}: two processes that never talk / one", ratio(times, "one", "apart")])
    return table


def seconds_to_resume(files, batches):
    first, second = loader_of(files), loader_of(files)
    position = next(itertools.islice(first.read(0, None, is_mid_epoch=False), batches - 1, None)).position
    started = time.perf_counter()
    next(second.read(0, position, is_mid_epoch=True))
    return time.perf_counter() - started


class Converted(torch.utils.data.Dataset):
    def __init__(self, count):
        self.inputs, self.labels = torch.randn(count, 784), torch.randint(10, (count,))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"inputs": self.inputs[index].float(), "labels": self.labels[index]}


def cost_of_a_sample(rounds):
    """CPU time, so that other work on the machine does not show."""

    def seconds(open_epoch):
        started = time.process_time()
        sum(1 for _ in open_epoch())
        return time.process_time() - started

    dataset = Converted(16_384)
    ours = fulmen.DataModule(dataset, batch_size=128).train_dataloader()
    epochs = {
        "fulmen": partial(ours.read, 0, None, is_mid_epoch=False),
        "torch": torch.utils.data.DataLoader(dataset, 128, shuffle=True).__iter__,
    }
    times = in_turns({name: partial(seconds, epoch) for name, epoch in epochs.items()}, rounds)
    return [
        ["a Dataset class: microseconds a sample", 1e6 * statistics.median(times["fulmen"]) / len(dataset)],
        ["the same / torch's DataLoader", ratio(times, "fulmen", "torch")],
    ]


def first_batch(size):
    tracemalloc.start()
    started = time.perf_counter()
    next(iter(fulmen.DataModule(range(size), batch_size=128).train_dataloader()))
    seconds, (_, peak) = time.perf_counter() - started, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return [["a billion samples: seconds to the first batch", seconds], ["the same: Python's peak, MB", peak / 2**20]]


def main():
    args = arguments(__doc__, rounds=5).parse_args()
    silence()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        files = write_corpus(folder)
        times = in_turns({count: partial(seconds_for_epoch, files, count) for count in (1, 2)}, args.rounds)
        table = [["samples a second, one worker", 16_000 / statistics.median(times[1])]]
        table.append(["two workers / one", ratio(times, 1, 2)])
        port = free_port()
        table += in_new_processes(on_rank, [(rank, port, files, args.rounds) for rank in (0, 1)])[0]
        # 500 batches are 4 shards in each of the 8 lanes, so both stand as far into a shard.
        times = in_turns({count: partial(seconds_to_resume, files * 3, count) for count in (64, 564)}, 3)
        table.append(["time of a resume after 32 used shards / after none", ratio(times, 564, 64)])
    table += cost_of_a_sample(args.rounds) + first_batch(10**9)
    print(tabulate(table, ["", "measured"], tablefmt="github", floatfmt=".2f"))
    print(f"\n{hardware()}; median of {args.rounds} paired rounds")


if __name__ == "__main__":
    main()
