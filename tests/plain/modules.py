"""LightningModules as people write them, with nothing of fulmen's."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import batches


def dataset(size, seed=1):
    return TensorDataset(*batches([size], seed)[0])


def loaders(*, shuffle=False, batch_size=4):
    return DataLoader(dataset(24), batch_size=batch_size, shuffle=shuffle), DataLoader(
        dataset(7, 2), batch_size=batch_size
    )


class Classifier(lightning.LightningModule):
    """A noisy one has BatchNorm and dropout."""

    def __init__(self, lr: float = 0.1, is_noisy: bool = False):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        noise = [nn.BatchNorm1d(6), nn.Dropout(0.3)] if is_noisy else []
        self.body, self.head = nn.Sequential(nn.Linear(4, 6), *noise, nn.Tanh()), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.SGD(trainable, lr=self.hparams.lr, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


class Adversarial(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.generator, self.critic = nn.Linear(2, 4), nn.Linear(4, 1)
        self.automatic_optimization = False

    def training_step(self, batch):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            with self.toggled_optimizer(optimizer):
                fake = self.generator(torch.randn(len(batch[0]), 2))
                loss = sign * (self.critic(batch[0]).tanh().mean() - self.critic(fake).tanh().mean())
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()
        self.log("gap", loss, on_epoch=True)

    def configure_optimizers(self):
        return [torch.optim.Adam(network.parameters(), lr=0.01) for network in (self.generator, self.critic)]


class Data(lightning.LightningDataModule):
    def __init__(self, batch_size: int = 4):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loaders(batch_size=self.hparams.batch_size)[0]

    def val_dataloader(self):
        return loaders(batch_size=self.hparams.batch_size)[1]

    test_dataloader = predict_dataloader = val_dataloader
