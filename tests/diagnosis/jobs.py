"""Small jobs with a fault planted in one sample, and the plain loop that says what their updates are."""

import math

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import fulmen
from tests.helpers import sgd
from tests.run.stops import FLAGS

BAD = 21  # The sample with the fault. Unshuffled batches of 8 have it at step 2.


def table(size=48, *, value=None, label=None, at=BAD):
    """Three classes that a line separates. `value` goes into one feature of a sample, and `label` replaces its own."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(size) % 3
    x = 0.3 * torch.randn(size, 4, generator=generator) + 2 * F.one_hot(y, 4)
    if value is not None:
        x[at, 1] = value
    if label is not None:
        y[at] = label
    return TensorDataset(x, y)


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def network(*middle, first=None):
    torch.manual_seed(0)
    return nn.Sequential(first or nn.Identity(), nn.Linear(4, 16), *middle, nn.ReLU(), nn.Linear(16, 3))


def classify(self, batch, stage):
    return {"loss": F.cross_entropy(self.net(batch[0]), batch[1])}


def own(net=None, forward=classify, **keywords):
    return fulmen.Module(forward=forward, net=net or network(), **{"optim": sgd(), **keywords})


class Plain(lightning.LightningModule):
    def __init__(self, net=None):
        super().__init__()
        self.net = net or network()

    def training_step(self, batch, batch_idx):
        return classify(self, batch, "fit")["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Manual(Plain):
    def __init__(self, net=None):
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


KINDS = {"module": own, "plain": Plain, "manual": Manual}


def in_order(dataset, **options):
    return fulmen.DataModule(dataset, **{"batch_size": 8, "shuffle": False, **options})


def fit(module, data, run_dir="run", **options):
    limit = {} if "max_steps" in options else {"max_epochs": 1}
    fulmen.fit(module, data, run_dir=run_dir, **{"seed": 1, **FLAGS, **limit, **options})
    return fulmen.Run(run_dir)


def by_hand(net, dataset, size, epochs=1):
    """Yields the loss and the gradient norm of each update, before it steps. One that is not finite is left out."""
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(epochs):
        for x, y in torch.utils.data.DataLoader(dataset, size):
            optimizer.zero_grad()
            (loss := F.cross_entropy(net(x), y)).backward()
            norm = torch.cat([one.grad.flatten() for one in net.parameters()]).norm().item()
            yield loss.item(), norm
            if math.isfinite(norm):
                optimizer.step()
