"""This file moves batches to the device, through the user's three transfer hooks if any is overridden."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device

from fulmen._support import lightning, rng
from fulmen.data.passes import Passes
from fulmen.engine.forward.delivery import Delivery


class Transfer:
    """`Transfer` stands in for the two methods through which Lightning's loops move a batch."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self.has_hooks = True  # Without any, Lightning's way to them is left out. It costs 5% of a small step.
        self.seed = 0  # For the hooks' draws on the next batch's passes.
        self._delivery: Delivery | None = None

    def prepare(self, batch: Any, dataloader_idx: int = 0) -> Any:
        """Call `on_before_batch_transfer`. For passes that waits until each is moved."""
        if not self.has_hooks or type(batch) is Passes:
            return batch
        return lightning.call_before_transfer(self._module, batch, dataloader_idx)

    def move(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        """Move a batch. Under `global_batch_size` its passes move one by one, and Lightning gets them joined."""
        device = device or self._module.device
        if type(batch) is not Passes:
            return self._move_one(batch, device, dataloader_idx)
        moved = []
        for number, one in zip(batch.indices or [0], batch.batches, strict=True):
            if one is not None and self.has_hooks:
                rng.seed_on(device, rng.derive_seed(self.seed, "transfer", number))
                one = self.prepare(one, dataloader_idx)
            moved.append(None if one is None else self._move_one(one, device, dataloader_idx))
        self._delivery = Delivery(batch._replace(batches=moved))
        return self._delivery.joined

    def _move_one(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if self.has_hooks:
            return lightning.call_transfer(self._module, batch, device, dataloader_idx)
        if type(batch) in (list, tuple, dict):
            fields = batch.values() if type(batch) is dict else batch
            if all(type(field) is torch.Tensor and field.device == device for field in fields):
                return type(batch)(batch)
        return move_data_to_device(batch, device)

    def take_delivery(self) -> Delivery | None:
        """Return the passes of the batch that was last moved, if it came in passes."""
        delivery, self._delivery = self._delivery, None
        return delivery
