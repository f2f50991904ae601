"""Draws LightningModules that know nothing of fulmen, from what Lightning lets a module do."""

import random
from types import SimpleNamespace

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

from tests.helpers import mlp
from tests.plain.modules import dataset

OVERRIDES = ("optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping", "lr_scheduler_step", "backward")
OPTIMIZERS = {
    "SGD": lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9),
    "AdamW": lambda groups: torch.optim.AdamW(groups, lr=0.02),
    "LBFGS": lambda groups: torch.optim.LBFGS(groups, lr=0.2, max_iter=2),
}


def draw(seed):
    """Returns a description of a module, its data and its Trainer."""
    source = random.Random(seed)
    pick = lambda *options: source.choice(options)  # noqa: E731
    is_manual = source.random() < 0.25
    accumulate = 1 if is_manual else pick(1, 1, 2, 3)
    case = SimpleNamespace(
        is_manual=is_manual,
        optimizers=pick(1, 2) if is_manual else 1,
        steps_every=pick(1, 2),
        optimizer=pick("SGD", "AdamW"),
        form=pick("bare", "list", "two lists", "dict", "list of dicts"),
        scheduler=pick(None, "step", "cycle", "plateau"),
        interval=pick("step", "epoch"),
        frequency=pick(1, 1, 2),
        returns=pick("tensor", "dict"),
        none_at=pick((), (), (1,), (2, 5)) if accumulate == 1 else (),
        overrides=[name for name in OVERRIDES if source.random() < 0.3],
        moves_batches=pick(False, True),
        logs=[
            {"on_step": on_step, "on_epoch": on_epoch, "reduce_fx": pick("mean", "mean", "sum", "max", "min")}
            | pick({}, {"batch_size": 2}, {"prog_bar": True}, {"logger": False}, {"sync_dist": True})
            for on_step, on_epoch in source.sample([(True, True), (True, False), (False, True), (None, None)], 3)
        ],
        validation_sets=pick(0, 1, 1, 2),
        data_from=pick("loaders", "datamodule", "module"),
        flags={
            "accumulate_grad_batches": accumulate,
            "log_every_n_steps": pick(1, 2),
            "num_sanity_val_steps": pick(0, 1),
        },
    )
    case.flags |= pick({"max_epochs": 3}, {"max_epochs": 3}, {"max_steps": 8})
    case.flags |= pick({}, {}, {"val_check_interval": 3} if accumulate != 2 else {}, {"check_val_every_n_epoch": 2})
    if not is_manual:
        case.flags |= pick(
            {}, {"gradient_clip_val": 0.3}, {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}
        )
    if "gradient_clip_algorithm" in case.flags:  # Lightning fails to clip by value where there is no gradient.
        case.none_at = ()
    return case


class Data(lightning.LightningDataModule):
    def __init__(self, case, shuffle):
        super().__init__()
        self.case, self.shuffle = case, shuffle

    def train_dataloader(self):
        return DataLoader(dataset(24, 1), batch_size=4, shuffle=self.shuffle)

    def val_dataloader(self):
        return [DataLoader(dataset(7, 2 + number), batch_size=4) for number in range(self.case.validation_sets)]


class Drawn(lightning.LightningModule):
    """`calls` notes what each override was given."""

    def __init__(self, case, is_noisy):
        super().__init__()
        self.case, self.seen, self.calls, self.validated = case, 0, [], []
        self.net = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3 if is_noisy else 0.0), mlp())
        self.accuracy = MulticlassAccuracy(3)
        self.automatic_optimization = not case.is_manual

    def training_step(self, batch, batch_idx):
        case, logits = self.case, self.net(batch[0])
        self.seen += len(logits)
        loss = F.cross_entropy(logits, batch[1]) * (1 + self.seen / 100)
        self.accuracy(logits, batch[1])
        self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_step=True, on_epoch=True)
        for number, options in enumerate(case.logs):
            self.log(f"value_{number}", logits.abs().max(), **options)
        if batch_idx in case.none_at:
            return None
        if case.is_manual:
            self.optimize(loss, batch_idx)
        return loss if case.returns == "tensor" else {"loss": loss, "logits": logits.detach()}

    def optimize(self, loss, batch_idx):
        self.manual_backward(loss)
        if (batch_idx + 1) % self.case.steps_every:
            return
        for optimizer in self.optimizers() if self.case.optimizers > 1 else [self.optimizers()]:
            self.clip_gradients(optimizer, gradient_clip_val=0.5, gradient_clip_algorithm="norm")
            optimizer.step()
            optimizer.zero_grad()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.calls.append(("batch_end", batch_idx, self.global_step, sorted(outputs or ())))

    def on_validation_model_zero_grad(self):
        """Lightning would drop what manual optimization has accumulated. fulmen keeps it."""

    def on_train_epoch_end(self):
        self.log("seen", float(self.seen))
        if self.case.is_manual:
            for config in self.trainer.lr_scheduler_configs:
                config.scheduler.step(*([1.0] if self.case.scheduler == "plateau" else []))

    def configure_optimizers(self):
        case = self.case
        parts = [self.net] if case.optimizers == 1 else [self.net[0], self.net[2]]
        optimizers = [OPTIMIZERS[case.optimizer](part.parameters()) for part in parts]
        schedulers = [self.schedule(optimizer) for optimizer in optimizers if case.scheduler]
        if case.form == "bare":
            return optimizers[0] if case.optimizers == 1 else tuple(optimizers)
        if case.form == "list":
            return optimizers
        if case.form == "two lists":
            return optimizers, schedulers
        dicts = [{"optimizer": optimizer} for optimizer in optimizers]
        for one, scheduler in zip(dicts, schedulers, strict=False):
            one["lr_scheduler"] = scheduler
        return dicts[0] if case.form == "dict" and case.optimizers == 1 else dicts

    def schedule(self, optimizer):
        case = self.case
        config = {} if case.is_manual else {"interval": case.interval, "frequency": case.frequency}
        if case.scheduler == "step":
            return config | {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.8)}
        if case.scheduler == "cycle":
            total = self.trainer.estimated_stepping_batches
            return config | {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total + 2)}
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.3)
        monitor = "val_loss" if case.validation_sets == 1 else "loss"
        return config | {"scheduler": plateau} | ({} if case.is_manual else {"monitor": monitor, "strict": False})


class Optional:
    """The methods that a drawn class may have."""

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits = self.net(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.log("val_max", logits.max(), reduce_fx="max")
        return logits.argmax(1)

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        if not self.trainer.sanity_checking:
            self.validated.append((batch_idx, dataloader_idx, outputs.tolist()))

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
        optimizer.step(closure=optimizer_closure)
        self.calls.append(("optimizer_step", epoch, batch_idx, self.global_step))
        with torch.no_grad():
            self.net[0].weight.mul_(0.99)

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        self.calls.append(("zero_grad", epoch, batch_idx))
        optimizer.zero_grad(set_to_none=False)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        value = gradient_clip_val or 0.4
        self.clip_gradients(optimizer, gradient_clip_val=value, gradient_clip_algorithm=gradient_clip_algorithm)

    def lr_scheduler_step(self, scheduler, metric):
        self.calls.append(("scheduler", self.global_step, metric is None))
        scheduler.step(*([] if metric is None else [metric]))

    def backward(self, loss):
        (2 * loss).backward()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch[0] - 1, batch[1]


def build(case, is_noisy=False):
    """Returns the module and the data arguments of `fit`. A noisy one has dropout and shuffles."""
    data = Data(case, shuffle=is_noisy)
    names = [*case.overrides, *(["on_after_batch_transfer"] if case.moves_batches else [])]
    if case.validation_sets:
        names += ["validation_step", "on_validation_batch_end"]
    methods = {name: vars(Optional)[name] for name in names}
    if case.data_from == "module":
        methods["train_dataloader"] = lambda self: data.train_dataloader()
        methods["val_dataloader"] = lambda self: data.val_dataloader()
    module = type("Drawn", (Drawn,), methods)(case, is_noisy)
    if case.data_from == "loaders":
        return module, (data.train_dataloader(), data.val_dataloader() or None)
    return module, (data,) if case.data_from == "datamodule" else ()
