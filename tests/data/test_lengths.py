"""A `len` that is an estimate loses no sample and no validation. An endless loader's is the length of an epoch."""

import itertools

import lightning
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import fulmen
from tests.data.runs import Seen, check_resumes, flat, forward, run
from tests.helpers import Plain, Rates, assert_same, batches, mlp, train_by_hand, trainer
from tests.processes import flags_for, on_kept_ranks, rank
from tests.run.stops import FLAGS


class Estimated:
    """It says `stated`, and gives `real` numbers, or endless ones if that is None."""

    def __init__(self, stated, real):
        self.stated, self.real = stated, real

    def __len__(self):
        return self.stated

    def __iter__(self):
        numbers = itertools.cycle(range(100)) if self.real is None else range(self.real)
        worker = get_worker_info()
        return itertools.islice(numbers, worker.id, None, worker.num_workers) if worker else iter(numbers)


class EstimatedStream(Estimated, IterableDataset):
    pass


KINDS = {
    "stream": lambda *sizes: fulmen.DataModule(EstimatedStream(*sizes), batch_size=2),
    "sampler": lambda *sizes: fulmen.DataModule(range(100), sampler=Estimated(*sizes), batch_size=2),
    "plain stream": lambda *sizes: DataLoader(EstimatedStream(*sizes), 2),
    "plain sampler": lambda *sizes: DataLoader(range(100), 2, sampler=Estimated(*sizes)),
}


class Validations(lightning.Callback):
    def __init__(self):
        self.steps, self.samples = [], []

    def on_validation_start(self, trainer, module):
        self.steps.append(trainer.global_step)
        self.samples.append([])

    def on_validation_batch_start(self, trainer, module, batch, *_):
        self.samples[-1] += batch.tolist()


def fit(train, val=None, *, stock=True, optim=None, callbacks=(), **flags):
    """Returns each epoch's samples, and the validations."""
    seen, validations = Seen(), Validations()
    module = fulmen.Module(forward=forward, net=torch.nn.Linear(1, 4), optim=optim or {"scheduler": None})
    flags = {"max_epochs": 2, "callbacks": [seen, validations, *callbacks], **flags}
    if isinstance(train, fulmen.DataModule):
        train.datasets["val"] = val or range(2)
        del train.val_dataloader
    data = [train] if isinstance(train, fulmen.DataModule) else [train, val or DataLoader(range(2))]
    if stock:
        trainer(**flags).fit(module, *data)
    else:
        fulmen.fit(module, *data, run_dir="run", **{**FLAGS, "num_sanity_val_steps": 0, **flags})
    return list(map(flat, seen.epochs.values())), validations


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("real", "stock"), [(5, True), (5, False), (13, True), (13, False), (60, True)])
def test_every_sample_is_trained_on_and_every_epoch_validated_once(kind, real, stock, said):
    epochs, validations = fit(KINDS[kind](8, real), stock=stock)
    steps = -(-real // 2)
    assert epochs == [list(range(real))] * 2 and validations.steps == [steps, 2 * steps] and said["WARNING"] == []


def test_the_short_batches_of_a_streams_workers_are_all_used():
    train, val = (DataLoader(EstimatedStream(10, 10), 4, num_workers=2) for _ in range(2))
    epochs, validations = fit(train, val)
    assert [sorted(one) for one in epochs + validations.samples] == [list(range(10))] * 4


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("real", "stops"), [(5, [3, 4]), (13, [3, 4, 5, 7, 12]), (50, [4, 20]), (None, [4, 5])])
def test_a_resume_is_exact_on_either_side_of_the_stated_end(kind, real, stops, said):
    whole = check_resumes(lambda: KINDS[kind](8, real), stops)
    assert list(map(flat, whole)) == [list(range(real or 8))] * 2 and said["WARNING"] == []


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("real", "limit", "used"), [(13, 3, 6), (13, 6, 12), (13, 0.5, 4), (None, 6, 8)])
def test_limit_train_batches_still_cuts(kind, real, limit, used):
    epochs, validations = fit(KINDS[kind](8, real), limit_train_batches=limit)
    assert epochs == [list(range(used))] * 2 and validations.steps == [used // 2, used]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("real", [5, 13])
def test_a_run_that_fit_has_stopped_at_any_step_misses_nothing(real):
    last, steps, samples = -(-real // 2), [], []
    for limit in sorted({2, 3, 4, last, last + 1, 2 * last + 1}):
        epochs, validations = fit(KINDS["plain stream"](8, real), stock=False, max_epochs=None, max_steps=limit)
        steps, samples = steps + validations.steps, samples + flat(epochs)
    assert samples == [*range(real), *range(real), 0, 1] and {last, 2 * last} <= set(steps)


def test_steps_per_epoch_runs_on_through_an_endless_sampler():
    data = fulmen.DataModule(range(100), sampler=Estimated(4, None), batch_size=2, steps_per_epoch=3)
    assert flat(run(data)[0]) == list(range(12))


def test_an_endless_stream_that_counts_on_skips_nothing_and_is_tried_once():
    class Counting(IterableDataset):
        count, reads = 0, []

        def __len__(self):
            return 4

        def __iter__(self):
            while True:
                self.count += 1
                self.reads.append(self.count)
                yield self.count

    assert fit(DataLoader(Counting(), 2), max_epochs=3)[0] == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]]
    assert len(Counting.reads) == 12 + 2 * 101


@pytest.mark.parametrize("stated", [3, 9])
def test_a_plain_modules_accumulation_follows_the_real_batches(stated):
    class Loader:
        def __len__(self):
            return stated

        def __iter__(self):
            return iter(data)

    data, module = batches([4] * 5), Plain()
    fulmen.fit(module, Loader(), run_dir="run", max_epochs=2, accumulate_grad_batches=2, **FLAGS)
    assert_same(module.net, train_by_hand(mlp(), [data[:2], data[2:4], data[4:]] * 2))


@pytest.mark.parametrize("real", [4, 14])
def test_a_schedule_ends_with_the_real_batches_also_after_a_resume(real):
    def rates_of(**options):
        optim, rates = {"optimizer": {"lr": 1.0}, "scheduler": "LinearLR"}, Rates()
        module = fulmen.Module(forward=forward, net=torch.nn.Linear(1, 4), optim=optim)
        callbacks = [rates, Seen(save_at=real // 2 + 1)]
        trainer(max_epochs=3, callbacks=callbacks).fit(module, KINDS["plain stream"](8, real), **options)
        return rates.seen[0]

    whole = rates_of()
    assert len(whole) == 3 * real // 2 and whole[-1] == pytest.approx(1 / len(whole))
    assert rates_of(ckpt_path="saved.ckpt") == whole[real // 2 + 1 :]


@pytest.mark.parametrize("real", [5, 13, 60, None])
def test_a_validation_has_every_sample(real):
    expected = list(range(real or 8))
    assert fit(fulmen.DataModule(range(2), batch_size=2), EstimatedStream(8, real))[1].samples == [expected] * 2
    loaders = [KINDS["plain stream"](8, real), DataLoader(range(3)), KINDS["plain sampler"](8, real)]
    assert fit(DataLoader(range(2)), loaders)[1].samples == [[*expected, 0, 1, 2, *expected]] * 2


def test_limit_val_batches_still_cuts():
    _, validations = fit(DataLoader(range(2)), KINDS["plain stream"](8, 13), limit_val_batches=5)
    assert validations.samples == [list(range(10))] * 2


def uneven_ranks(sizes):
    return check_resumes(lambda: KINDS["plain stream"](8, sizes[rank()]), [3, 5], ranks=2)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("sizes", [(8, 12), (3, 8), (11, 5)])
def test_a_rank_whose_stream_ends_first_runs_fillers(sizes):
    for size, epochs in zip(sizes, on_kept_ranks(uneven_ranks, sizes), strict=True):
        assert list(map(flat, epochs)) == [list(range(size))] * 2 and len(epochs[0]) == -(-max(sizes) // 2)


def changing_batches_in_place(kind):
    class Batches(Estimated):
        def __iter__(self):
            for index in range(4):
                if index < 2 or not rank():
                    yield {"raw": torch.tensor([index + 10 * rank()])}
                elif kind == "missing":
                    yield None

    def popping(self, batch, stage):
        return forward(self, batch.pop("raw"), stage)

    module = fulmen.Module(forward=popping, net=torch.nn.Linear(1, 4), optim={"scheduler": None})
    (fitting := trainer(max_epochs=1, **flags_for("ddp"))).fit(module, Batches(4, 4))
    return fitting.global_step


@pytest.mark.parametrize("kind", ["ended", "missing"])
def test_a_filler_is_a_batch_that_no_step_has_changed(kind):
    assert on_kept_ranks(changing_batches_in_place, kind) == [4, 4]


def shared_stream():
    return check_resumes(lambda: KINDS["stream"](8, 13), [3], ranks=2)


def test_ranks_share_a_stream_up_to_its_real_end():
    assert sorted(flat([epochs[1] for epochs in on_kept_ranks(shared_stream)])) == list(range(13))


def validated_on_two_ranks(sizes):
    return fit(DataLoader(range(2)), KINDS["plain stream"](8, sizes[rank()]), **flags_for("ddp"))[1].samples[0]


@pytest.mark.parametrize("sizes", [(11, 12), (8, 12)])
def test_each_rank_validates_to_the_real_end_of_its_stream(sizes):
    assert on_kept_ranks(validated_on_two_ranks, sizes) == [list(range(size)) for size in sizes]
