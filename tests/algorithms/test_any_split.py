"""Promises 1 and 2 for every recipe, on drawn splits, against a plain loop on one large batch."""

import random

import lightning
import pytest

from tests import processes
from tests.algorithms.recipes import RECIPES, draw_data, own_batches, windows_of
from tests.helpers import assert_same, slow, trainer

EPOCHS = 2
pytestmark = pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")


def draw(name, seed, strategy):
    choose, ranks = random.Random(f"{name} {seed}"), 2 if strategy else 1
    window = [1, 2, 3][seed % 3]
    sizes = [[choose.randint(2, 5) for _ in range(ranks)] for _ in range(choose.randint(2 * window + 1, 3 * window))]
    micro_batch_size = choose.choice([None, 1, 2, 3 if strategy == "fsdp" else "auto"])
    return draw_data(sizes), window, micro_batch_size, choose.randrange(EPOCHS * len(sizes) - 1)


class SaveAt(lightning.Callback):
    def __init__(self, batch):
        self.batch = batch

    def on_train_batch_end(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx == self.batch:
            trainer.save_checkpoint("saved.ckpt")


def whole_and_resumed(name, seed, strategy=None):
    data, window, micro_batch_size, save_at = draw(name, seed, strategy)
    results = []
    for callbacks, path in (([SaveAt(save_at)], None), ([], "saved.ckpt")):
        module = RECIPES[name].module(micro_batch_size=micro_batch_size)
        flags = processes.flags_for(strategy) if strategy else {}
        run = trainer(max_epochs=EPOCHS, accumulate_grad_batches=window, callbacks=callbacks, **flags)
        run.fit(module, own_batches(data), ckpt_path=path)
        results.append((processes.whole_weights(module.nets), run.global_step))
    return results


def check(results, name, seed, strategy=None):
    (whole, steps), (resumed, _) = results
    windows = windows_of(*draw(name, seed, strategy)[:2], EPOCHS)
    assert steps == len(windows)
    assert_same(whole, RECIPES[name].by_hand(windows), rtol=1e-6, atol=1e-7)
    assert_same(resumed, whole, exactly=True)


@pytest.mark.quick_cases(7)
@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 6))])
@pytest.mark.parametrize("name", RECIPES)
def test_one_process(name, seed, said):
    check(whole_and_resumed(name, seed), name, seed)
    assert all("cannot return to its" in warning for warning in said["WARNING"])


def with_seeds(name, seeds, strategy):
    return {seed: whole_and_resumed(name, seed, strategy) for seed in seeds}


SHARDED = [name for name in RECIPES if RECIPES[name].can_be_sharded]
QUICK_WHEN_SHARDED = ("gan", "clip")


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("name", "strategy", "seeds"),
    [
        *((name, "ddp", [1]) for name in RECIPES),
        *((name, "fsdp", [1]) for name in QUICK_WHEN_SHARDED),
        *(slow(name, "ddp", [0, 2]) for name in RECIPES),
        *(slow(name, "fsdp", [0, 2] if name in QUICK_WHEN_SHARDED else [0, 1, 2]) for name in SHARDED),
    ],
    ids=str,
)
def test_two_ranks(name, strategy, seeds):
    for per_seed in processes.on_kept_ranks(with_seeds, name, seeds, strategy):
        for seed, results in per_seed.items():
            check(results, name, seed, strategy)
