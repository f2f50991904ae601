"""Runs that note which samples they train on."""

import itertools

import lightning
import torch

import fulmen
from tests import processes
from tests.helpers import trainer


def forward(self, batch, stage):
    return {"loss": torch.dropout(self.net(batch.float().view(-1, 1) / 1000), 0.2, self.training).square().mean()}


class Seen(lightning.Callback):
    """By epoch, then by batch. A filler is an empty batch."""

    def __init__(self, save_at=None):
        self.epochs, self.save_at = {}, save_at

    def on_train_batch_end(self, trainer, module, outputs, batch, _):
        is_filler = fulmen.callbacks.Context(module).is_filler
        self.epochs.setdefault(trainer.current_epoch, []).append([] if is_filler else batch.tolist())
        if trainer.fit_loop.total_batch_idx + 1 == self.save_at:
            trainer.save_checkpoint("saved.ckpt")


def run(data, *, save_at=None, resume=False, ranks=1, epochs=2):
    torch.manual_seed(0)
    module, seen = fulmen.Module(forward=forward, net=torch.nn.Linear(1, 4), optim={"scheduler": None}), Seen(save_at)
    flags = processes.flags_for("ddp") | {"devices": ranks} if ranks > 1 else {}
    trainer(max_epochs=epochs, callbacks=[seen], **flags).fit(module, data, ckpt_path="saved.ckpt" if resume else None)
    return list(seen.epochs.values()), module.net.weight.detach()


def flat(nested):
    return [sample for item in nested for sample in flat(item)] if isinstance(nested, list | tuple) else [nested]


def batches_of(epochs):
    return [batch for epoch in epochs for batch in epoch]


def read(data, epochs=2, first=0, after=None, is_mid_epoch=False):
    """Reads as the loop does, without a Trainer. Returns each epoch's `LoadedBatch`es."""
    loader, found = data.train_dataloader(), []
    for epoch in range(first, epochs):
        found.append(list(loader.read(epoch, after, is_mid_epoch=is_mid_epoch)))
        after, is_mid_epoch = found[-1][-1].position, False
    loader.close()
    return found


def samples_of(data, epochs=2, **place):
    """The epochs that `run` gives on one rank."""
    return [[batch.data.tolist() for batch in epoch] for epoch in read(data, epochs, **place)]


def check_positions(make):
    """A new loader goes on from the position after every batch. Returns the epochs' samples."""
    epochs = read(make())
    whole = [[batch.data.tolist() for batch in epoch] for epoch in epochs]
    places = [(number, batch.position) for number, epoch in enumerate(epochs) for batch in epoch]
    for stop, ((number, position), (following, _)) in enumerate(itertools.pairwise(places), 1):
        rest = samples_of(make(), first=following, after=position, is_mid_epoch=following == number)
        assert batches_of(rest) == batches_of(whole)[stop:], stop
    return whole


def check_resumes(make, stops, ranks=1):
    """Returns the unbroken run's epochs."""
    for stop in stops:
        whole, weights = run(make(), save_at=stop, ranks=ranks)
        rest, resumed = run(make(), resume=True, ranks=ranks)
        assert batches_of(rest) == batches_of(whole)[stop:], stop
        assert torch.equal(resumed, weights), stop
    return whole
