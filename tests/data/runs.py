"""Runs that note which samples they train on."""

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


def check_resumes(make, stops, ranks=1):
    """Returns the unbroken run's epochs."""
    for stop in stops:
        whole, weights = run(make(), save_at=stop, ranks=ranks)
        rest, resumed = run(make(), resume=True, ranks=ranks)
        assert batches_of(rest) == batches_of(whole)[stop:], stop
        assert torch.equal(resumed, weights), stop
    return whole
