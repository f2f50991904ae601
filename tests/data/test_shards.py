import functools
import json
import random
import re
import weakref
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import fulmen
from tests import processes
from tests.data.runs import Seen, batches_of, check_positions, check_resumes, flat, forward, read, run, samples_of
from tests.helpers import slow, trainer
from tests.processes import on_ranks

LAYOUTS = {"uneven": [9, 0, 23, 4, 1, 12, 0, 7], "many": [3] * 24, "one": [30], "three": [20, 3, 9]}


def samples_in(sizes):
    return [list(range(100 * number, 100 * number + size)) for number, size in enumerate(sizes)]


def data(layout, buffer=0, **options):
    shards = fulmen.Shards(samples_in(LAYOUTS[layout]), iter, shuffle_buffer=buffer)
    return fulmen.DataModule(shards, **{"batch_size": 4, "seed": 1, **options})


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("buffer", [0, 5])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_epoch_has_every_sample_once_whatever_the_workers_and_resumes_anywhere(layout, buffer, said):
    epochs = check_positions(lambda: data(layout, buffer))
    assert sorted(flat(epochs[0])) == sorted(flat(epochs[1])) == flat(samples_in(LAYOUTS[layout]))
    assert (epochs[0] != epochs[1]) == (layout != "one" or buffer > 0)
    assert not buffer or samples_of(data(layout, buffer, num_workers=3)) == epochs
    assert said["WARNING"] == []


def test_without_shuffle_every_epoch_is_alike():
    first, second = samples_of(data("uneven", 5, shuffle=False))
    assert first == second and all(batch == sorted(batch) for batch in first)


def test_drop_last_leaves_only_full_batches():
    assert {len(batch) for batch in batches_of(samples_of(data("uneven", drop_last=True)))} == {4}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_under_steps_per_epoch_lanes_start_again_and_reach_every_shard(layout):
    check_positions(lambda: data(layout, 5, steps_per_epoch=8))
    epochs = samples_of(data(layout, 5, steps_per_epoch=40, num_workers=2))
    assert {len(batch) for batch in batches_of(epochs)} == {4}
    assert set(flat(epochs)) == set(flat(samples_in(LAYOUTS[layout])))


@pytest.mark.parametrize("stop", [7, slow(10), slow(13)])
def test_under_steps_per_epoch_a_run_with_workers_resumes(stop):
    check_resumes(lambda: data("uneven", 5, steps_per_epoch=10, num_workers=2), [stop])


def resumed_on_two_ranks():
    return {name: check_resumes(lambda name=name: data(name, 5), [3], ranks=2) for name in LAYOUTS}


def all_on_two_ranks():
    found = {job.__name__: job() for job in (resumed_on_two_ranks, collated_in_their_epochs, warnings_on_two_ranks)}
    return found | {"validated": validated(2)}


@functools.cache
def one_launch():
    return on_ranks(all_on_two_ranks)


def on_two_ranks(job):
    """What each rank got from one of the jobs. They share a launch."""
    return [found[job.__name__] for found in one_launch()]


@pytest.mark.slow
def test_two_ranks_have_every_sample_once_and_resume():
    first, second = on_two_ranks(resumed_on_two_ranks)
    for layout, sizes in LAYOUTS.items():
        for mine, theirs in zip(first[layout], second[layout], strict=True):
            assert len(mine) == len(theirs) and sorted(flat([mine, theirs])) == flat(samples_in(sizes))


def collated_in_their_epochs():
    epoch = [None]
    note = LambdaCallback(on_train_epoch_start=lambda running, _: epoch.append(running.current_epoch))
    loaders = data("many", steps_per_epoch=3, collate_fn=lambda samples: torch.full((len(samples),), epoch[-1]))
    module, seen = fulmen.Module(forward=forward, net=torch.nn.Linear(1, 4)), Seen()
    trainer(max_epochs=3, callbacks=[note, seen], **processes.flags_for("ddp")).fit(module, loaders)
    return {number: set(flat(batches)) for number, batches in seen.epochs.items()}


def test_two_ranks_collate_no_batch_before_its_epoch_has_begun():
    assert on_two_ranks(collated_in_their_epochs) == [{0: {0}, 1: {1}, 2: {2}}] * 2


def part_of_run(layout, ranks, resume):
    return run(data(layout, 5), save_at=2, resume=resume, ranks=ranks, epochs=1)[0][0][: None if resume else 2]


@pytest.mark.parametrize(
    ("layout", "before", "after"), [("many", 2, 1), slow("many", 2, 3), slow("three", 1, 2), slow("one", 1, 2)]
)
def test_on_another_number_of_ranks_nothing_is_lost_or_repeated(layout, before, after):
    parts = [on_ranks(part_of_run, layout, ranks, again, ranks=ranks) for ranks, again in ((before, 0), (after, 1))]
    assert sorted(flat(parts)) == flat(samples_in(LAYOUTS[layout]))


def warnings_on_two_ranks():
    with fulmen._support.messages.captured() as found:
        run(fulmen.DataModule(fulmen.Shards(samples_in([40, 4]), iter), batch_size=4), ranks=2)
    return found


def test_many_short_updates_get_one_warning():
    assert ["in 9 of this epoch's 10 batches" in text for text in on_two_ranks(warnings_on_two_ranks)[0]] == [True]


@pytest.mark.parametrize("buffer", [0, 3, 20])
def test_a_resume_opens_no_shard_that_is_used_up(buffer):
    def make():
        shards = fulmen.Shards(range(48), lambda n: opened.append(n) or samples[n], shuffle_buffer=buffer)
        return fulmen.DataModule(shards, batch_size=2, seed=1)

    samples, opened = samples_in([1, 2, 4] * 16), []
    (whole,) = read(make(), epochs=1)
    for stop in (9, 25, 40, 50):
        opened.clear()
        rest = samples_of(make(), epochs=1, after=whole[stop - 1].position, is_mid_epoch=True)
        assert rest[0] == [batch.data.tolist() for batch in whole[stop:]]
        assert sorted(opened) == sorted({sample // 100 for sample in flat(rest)})


def test_memory_is_bounded_by_the_buffers():
    class Sample:
        pass

    def many(_):
        for _ in range(2000):
            alive.add(sample := Sample())
            yield sample

    alive, shards = weakref.WeakSet(), fulmen.Shards([0, 1], many, shuffle_buffer=100)
    counts = [len(alive) for _ in fulmen.DataModule(shards, batch_size=10, collate_fn=len).train_dataloader()]
    assert 200 <= max(counts) <= 2 * (100 + 16 + 10 + 16)


def noisy(size):
    return (random.random() + torch.rand(()).item() for _ in range(size))


def test_what_read_draws_is_the_same_with_workers_and_after_a_resume():
    def make(**options):
        return fulmen.DataModule(fulmen.Shards([40, 37], noisy, shuffle_buffer=6), batch_size=8, seed=1, **options)

    epochs = check_positions(make)
    assert samples_of(make(num_workers=2)) == epochs and len(set(flat(epochs))) == 2 * 77


def read_lines(path):
    with Path(path).open() as file:
        yield from map(json.loads, file)


def read_parquet(path):
    for batch in pq.ParquetFile(path).iter_batches(5):
        yield from batch.to_pylist()


def ids(samples):
    return torch.tensor([sample["id"] for sample in samples])


def from_files(kind):
    lines, tables = sorted(map(str, Path().glob("*.jsonl"))), sorted(Path().glob("*.parquet"))
    if kind == "hugging face":
        stream = datasets.load_dataset("json", data_files=lines, split="train", streaming=True, cache_dir="cache")
        return fulmen.Shards(stream.map(lambda row: {"more": 1}), shuffle_buffer=4)
    source = (lines, read_lines) if kind == "json lines" else (tables, read_parquet)
    return fulmen.Shards(*source, shuffle_buffer=4)


@pytest.mark.parametrize("kind", [slow("json lines"), slow("parquet"), "hugging face"])
def test_real_files_in_workers_and_a_list_that_changes(kind, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for number, samples in enumerate(samples_in([9, 14, 3, 7])):
        rows = [{"id": sample} for sample in samples]
        Path(f"{number}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        pq.write_table(pa.Table.from_pylist(rows), f"{number}.parquet")

    def make():
        return fulmen.DataModule(from_files(kind), batch_size=4, collate_fn=ids, num_workers=2, seed=1)

    assert sorted(flat(check_resumes(make, [5])[1])) == flat(samples_in([9, 14, 3, 7]))
    for path in list(Path().glob("3.*")):
        path.rename(path.with_stem("4"))
    with pytest.raises(ValueError, match="the checkpoint's run read 4 shards with hash"):
        run(make(), resume=True)


def validated(ranks):
    torch.manual_seed(0)
    module = fulmen.Module(forward=forward, net=torch.nn.Linear(1, 4))
    samples = samples_in(LAYOUTS["three"])
    given = fulmen.DataModule(val={"shards": fulmen.Shards(samples, iter), "list": flat(samples)}, batch_size=4)
    return trainer(**processes.flags_for("ddp") if ranks > 1 else {}).validate(module, given, verbose=False)


@pytest.mark.parametrize("ranks", [1, 2])
def test_validation_counts_every_sample_once(ranks):
    shards, listed = validated(1) if ranks == 1 else on_two_ranks(validated)[0]
    assert shards["val_loss/shards"] == pytest.approx(listed["val_loss/list"])


def broken(name):
    yield 1
    raise KeyError("text")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_read_names_its_shard(workers):
    with pytest.raises(RuntimeError, match=r"Reading shard 'a\.jsonl' failed: KeyError: 'text'"):
        run(fulmen.DataModule(fulmen.Shards(["a.jsonl"], broken), num_workers=workers))


BAD = {
    "the list is empty": lambda: fulmen.Shards([], iter),
    "expected a list or a Hugging Face IterableDataset, got str": lambda: fulmen.Shards("data/*.jsonl", iter),
    "Pass read=": lambda: fulmen.Shards(["a"]),
    "gave no batch": lambda: run(fulmen.DataModule(fulmen.Shards([0, 0], range))),
    "A source has no sample": lambda: run(fulmen.DataModule(fulmen.Shards([0, 0], range), steps_per_epoch=2)),
    "read returned a str": lambda: run(fulmen.DataModule(fulmen.Shards(["a"], str))),
}


def refusal_in_worker(_):
    with pytest.raises(ValueError, match="Every worker would read all") as refusal:
        iter(fulmen.Shards([1], range))
    return str(refusal.value)


def test_several_workers_of_a_plain_loader_are_refused():
    assert len(list(torch.utils.data.DataLoader([0], num_workers=2, collate_fn=refusal_in_worker))) == 1


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises((ValueError, RuntimeError), match=re.escape(message)):
        BAD[message]()


def numbers():
    return datasets.Dataset.from_dict({"id": range(40)}).to_iterable_dataset(4)


@pytest.mark.parametrize(
    "change",
    [
        lambda: numbers().skip(9),
        lambda: numbers().take(13),
        lambda: datasets.interleave_datasets([numbers(), numbers().map(lambda row: {"id": -row["id"]})], [0.7, 0.3], 1),
        lambda: numbers().shuffle(seed=0, buffer_size=5).filter(lambda row: row["id"] % 3),
        lambda: datasets.concatenate_datasets([numbers(), numbers()]),
    ],
)
def test_a_hugging_face_stream_gives_the_samples_that_it_gives_alone(change):
    (epoch,) = samples_of(fulmen.DataModule(fulmen.Shards(change()), batch_size=4, collate_fn=ids), epochs=1)
    assert sorted(flat(epoch)) == sorted(row["id"] for row in change())


def test_a_stream_that_is_split_by_node_and_empty_validation_shards_are_refused():
    from datasets.distributed import split_dataset_by_node

    with pytest.raises(ValueError, match="split by node"):
        fulmen.Shards(split_dataset_by_node(numbers(), 0, 2))
    with pytest.raises(ValueError, match="the set 'b' has no sample"):
        run(data("one", val={"a": range(4), "b": fulmen.Shards([[]], iter)}))


@pytest.mark.parametrize("item", [lambda n: (Path(f"{n}.parquet"), 0), lambda n: {"path": Path(f"{n}")}, range])
def test_items_of_any_kind_tell_lists_apart(item):
    assert fulmen.Shards([item(1)], iter).identity != fulmen.Shards([item(2)], iter).identity


def test_a_corpus_that_has_moved_goes_on_without_a_word_and_another_one_is_named(said):
    def corpus(folder, first=0):
        shards = fulmen.Shards([f"{folder}/train/0"], lambda _: range(first, first + 20))
        return fulmen.DataModule(shards, batch_size=4, shuffle=False)

    run(corpus("en"), save_at=2)
    assert flat(run(corpus("moved"), resume=True)[0]) == [*range(8, 20), *range(20)]
    assert said["WARNING"] == []
    run(corpus("de", first=100), resume=True)
    assert ["other values than before" in text for text in said["WARNING"]] == [True]


@pytest.mark.parametrize("now", [{"buffer": 2}, {"buffer": 25}, {"buffer": 9, "shuffle": False}])
@pytest.mark.parametrize("layout", ["uneven", "one"])
def test_other_shuffling_at_a_resume_loses_and_repeats_nothing(layout, now):
    first = read(data(layout, 9), epochs=1)[0][:3]
    rest = samples_of(data(layout, **now), epochs=1, after=first[-1].position, is_mid_epoch=True)
    assert sorted(flat([[batch.data.tolist() for batch in first], rest])) == flat(samples_in(LAYOUTS[layout]))
