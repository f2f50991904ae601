"""Where recorded values go: callbacks, the progress bar and the loggers."""

from collections.abc import Collection, Mapping

import torch
from lightning.pytorch import Trainer


def publish(trainer: Trainer, values: Mapping[str, float], taken: Collection[str]) -> dict[str, torch.Tensor]:
    """Show values to callbacks and the bar, and return them for the loggers. `self.log` keeps its names."""
    tensors = {
        name: torch.tensor(value, dtype=torch.float64)
        for name, value in values.items()
        if name.partition("/dataloader_idx_")[0] not in taken
    }
    trainer.callback_metrics.update(tensors)
    on_bar = {n: values[n] for n in tensors if n.startswith(("train_loss", "val_")) and not n.endswith("_epoch")}
    trainer.progress_bar_metrics.update(list(on_bar.items())[:4])
    return tensors
