"""The same training in each library: AdamW, a cosine schedule, clipping, and the loss recorded."""

import math
import tempfile

import lightning
import torch
import torch.nn.functional as F

import fulmen

RATE, CLIP = 1e-3, 1.0


def loss_of(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1])


def optimizers_for(workload, net, data, fused=False):
    """(parameters, optimizer, scheduler) for each of the workload's optimizers."""
    for parameters in workload.shares(net):
        optimizer = torch.optim.AdamW(parameters, lr=RATE, fused=fused or None)
        updates = math.ceil(len(data) / workload.accumulation)
        yield parameters, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)


def step_all(optimizers):
    for parameters, optimizer, scheduler in optimizers:
        torch.nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def plain_loop(workload, net, data, fused=False):
    optimizers, total = list(optimizers_for(workload, net, data, fused)), 0.0
    for number, batch in enumerate(data, start=1):
        loss = loss_of(net, batch)
        (loss if workload.accumulation == 1 else loss / workload.accumulation).backward()
        total += loss.item()
        if number % workload.accumulation == 0:
            step_all(optimizers)


class InLightning(lightning.LightningModule):
    """Automatic optimization, where Lightning has it: for one optimizer."""

    def __init__(self, net, optimizers):
        super().__init__()
        self.net, self.given = net, optimizers
        self.automatic_optimization = len(optimizers) == 1

    def training_step(self, batch, batch_idx):
        loss = loss_of(self.net, batch)
        self.log("train_loss", loss)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            step_all(zip([share for share, _, _ in self.given], self.optimizers(), self.lr_schedulers(), strict=True))
        return loss

    def configure_optimizers(self):
        return [{"optimizer": o, "lr_scheduler": {"scheduler": s, "interval": "step"}} for _, o, s in self.given]


def trainer_flags(workload, net):
    return {
        "accelerator": next(net.parameters()).device.type,
        "devices": 1,
        "max_epochs": 1,
        "accumulate_grad_batches": workload.accumulation,
        "gradient_clip_val": CLIP,
    }


BARE = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def with_lightning(workload, net, data, fused=False, **flags):
    module = InLightning(net, list(optimizers_for(workload, net, data, fused)))
    clipping = {} if module.automatic_optimization else {"gradient_clip_val": None}
    lightning.Trainer(**trainer_flags(workload, net) | BARE | clipping | flags).fit(module, data)


def forward(self, batch, stage):
    return {"loss": loss_of(self.net, batch)}


def module_for(workload, net, **keywords):
    entry = {"optimizer": {"type": "AdamW", "lr": RATE}}
    optim = {"matrices": {**entry, "ndim": 2}, "rest": entry} if workload.two_optimizers else entry
    return fulmen.Module(**{"forward": forward, "net": net, "optim": optim} | keywords)


def with_fulmen(workload, net, data, keywords=None, **flags):
    trainer = lightning.Trainer(**trainer_flags(workload, net) | BARE | flags)
    trainer.fit(module_for(workload, net, **keywords or {}), data)


def with_fit(workload, net, data):
    """With everything that `fit` turns on: exact resume, signals, checkpoints, metrics.csv and TensorBoard."""
    with tempfile.TemporaryDirectory() as folder:
        flags = trainer_flags(workload, net) | {"enable_progress_bar": False, "enable_model_summary": False}
        fulmen.fit(module_for(workload, net), data, run_dir=folder, **flags)
