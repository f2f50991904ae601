"""Loaders that `DataModule` did not make go on exactly from any position."""

import io

import lightning
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import fulmen
from fulmen.data.replayed import as_loader
from tests.data.runs import batches_of, flat, run
from tests.helpers import slow, trainer
from tests.run.stops import SeekingStream, SizedSeekingLoader

SAMPLES = range(11)


class Noisy:
    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        return index + torch.rand(()).item() / 2


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "persistent workers": lambda: DataLoader(Noisy(), 6, shuffle=True, num_workers=1, persistent_workers=True),
    "stateful": lambda: StatefulDataLoader(Noisy(), 4, shuffle=True),
    "stateful, workers": lambda: StatefulDataLoader(SAMPLES, 6, shuffle=True, num_workers=1),
    "stateful, persistent": lambda: StatefulDataLoader(
        SAMPLES, 6, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "stateful stream": lambda: StatefulDataLoader(SeekingStream(SAMPLES), 4),
    "stateful stream, drop_last": lambda: StatefulDataLoader(SeekingStream(SAMPLES), 4, drop_last=True),
    "own state": lambda: SizedSeekingLoader(torch.arange(11).split(4)),
    "our stream, drop_last": lambda: fulmen.DataModule(
        SeekingStream(SAMPLES), batch_size=4, drop_last=True, seed=0
    ).train_dataloader(),
}
WITH_WORKERS = ("persistent workers", "stateful, workers", "stateful, persistent")


def epochs_of(given, *, reloads, first=0, after=None, is_mid_epoch=False):
    """Reads as the loop does. Returns (epoch, samples, position) for each batch."""
    found, loader = [], None
    for epoch in range(first, 3):
        if reloads or loader is None:
            loader = as_loader(CombinedLoader(given), seed=0, rank=0, replicas=1)
        for batch in loader.read(epoch, after, is_mid_epoch=is_mid_epoch):
            found.append((epoch, batch.data.tolist(), after := batch.position))
        is_mid_epoch = False
    loader.close()
    return found


def through_a_checkpoint(position):
    torch.save(position, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("name", "reloads"),
    [slow(name, False) if name == "stateful, persistent" else (name, False) for name in LOADERS]
    + [slow(name, True) if name in WITH_WORKERS else (name, True) for name in LOADERS],
)
def test_a_loader_goes_on_from_every_position(name, reloads):
    whole = epochs_of(LOADERS[name](), reloads=reloads)
    epochs = [flat([samples for epoch, samples, _ in whole if epoch == number]) for number in range(3)]
    assert not epochs[0] == epochs[1] == epochs[2]
    assert all(len(set(map(int, epoch))) == len(epoch) == (8 if "drop_last" in name else 11) for epoch in epochs)
    for stop, (epoch, _, position) in enumerate(whole[:-1], 1):
        following = whole[stop][0]
        place = {"first": following, "after": through_a_checkpoint(position), "is_mid_epoch": following == epoch}
        rest = epochs_of(LOADERS[name](), reloads=reloads, **place)
        assert [batch[:2] for batch in rest] == [batch[:2] for batch in whole[stop:]], stop


def test_the_users_generator_is_left_as_it_was():
    given = LOADERS["own generator"]()
    epochs_of(given, reloads=True)
    assert torch.equal(given.generator.get_state(), torch.Generator().manual_seed(1).get_state())


@pytest.mark.parametrize("name", ["shuffled", "stateful", slow("persistent workers")])
def test_the_stock_trainer_resumes_exactly(name, said):
    whole, weights = run(LOADERS[name](), save_at=4, epochs=3)
    rest, resumed = run(LOADERS[name](), resume=True, epochs=3)
    assert batches_of(rest) == batches_of(whole)[4:] and torch.equal(resumed, weights) and said["WARNING"] == []


@pytest.mark.parametrize("reloads", [0, 1])
def test_a_plain_lightning_module_gets_a_new_order_in_each_epoch(reloads):
    class Plain(lightning.LightningModule):
        def training_step(self, batch):
            seen.extend(batch.tolist())

        def configure_optimizers(self):
            return torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])

    for steps, epochs in ((None, 2), (1, 6)):
        seen, data = [], fulmen.DataModule(range(12), batch_size=4, steps_per_epoch=steps)
        trainer(max_epochs=epochs, reload_dataloaders_every_n_epochs=reloads).fit(Plain(), data)
        assert seen[:12] != seen[12:] and sorted(seen[:12]) == sorted(seen[12:]) == list(range(12))
