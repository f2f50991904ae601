"""The same training in each library: AdamW, a cosine schedule, clipping, and the loss recorded."""

import math

import lightning
import torch
import torch.nn.functional as F

import fulmen

RATE, CLIP = 1e-3, 1.0


def loss_of(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1])


def adamw_and_cosine(parameters, updates, fused):
    optimizer = torch.optim.AdamW(parameters, lr=RATE, fused=fused or None)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)


def plain_loop(workload, net, data, fused=False):
    optimizer, scheduler = adamw_and_cosine(net.parameters(), math.ceil(len(data) / workload.accumulation), fused)
    total = 0.0
    for number, batch in enumerate(data, start=1):
        loss = loss_of(net, batch)
        (loss if workload.accumulation == 1 else loss / workload.accumulation).backward()
        total += loss.item()
        if number % workload.accumulation == 0:
            torch.nn.utils.clip_grad_norm_(net.parameters(), CLIP)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


class Automatic(lightning.LightningModule):
    def __init__(self, net, fused):
        super().__init__()
        self.net, self.fused = net, fused

    def training_step(self, batch, batch_idx):
        loss = loss_of(self.net, batch)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer, scheduler = adamw_and_cosine(self.parameters(), self.trainer.estimated_stepping_batches, self.fused)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def trainer_flags(workload, net):
    return {
        "accelerator": next(net.parameters()).device.type,
        "devices": 1,
        "max_epochs": 1,
        "accumulate_grad_batches": workload.accumulation,
        "gradient_clip_val": CLIP,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }


def with_lightning(workload, net, data, fused=False, **flags):
    lightning.Trainer(**trainer_flags(workload, net) | flags).fit(Automatic(net, fused), data)


def forward(self, batch, stage):
    return {"loss": loss_of(self.net, batch)}


def module_for(workload, net, **keywords):
    return fulmen.Module(**{"forward": forward, "net": net, "optim": {"type": "AdamW", "lr": RATE}} | keywords)


def with_fulmen(workload, net, data, keywords=None, **flags):
    lightning.Trainer(**trainer_flags(workload, net) | flags).fit(module_for(workload, net, **keywords or {}), data)
