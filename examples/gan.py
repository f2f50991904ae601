"""A GAN on Fashion-MNIST. On each batch the critic steps, and then the generator against the new critic."""

import fashion_data
import torch
import torch.nn.functional as F
from matplotlib.image import imsave
from torch import nn
from torch.utils.data import TensorDataset

import fulmen

NOISE = 64


def generate(self, count):
    return self.generator(torch.randn(count, NOISE, device=self.device))


def critic_forward(self, batch, stage):
    real = batch[0].flatten(1)
    with torch.no_grad():
        fake = generate(self, len(real))
    return {"loss": (F.softplus(-self.critic(real)) + F.softplus(self.critic(fake))).mean()}


def generator_forward(self, batch, stage):
    return {"loss": F.softplus(-self.critic(generate(self, len(batch[0])))).mean()}


def main():
    args = fashion_data.arguments(__doc__, "gan").parse_args()
    torch.manual_seed(0)
    generator = nn.Sequential(
        *(nn.Linear(NOISE, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 512), nn.BatchNorm1d(512), nn.ReLU()),
        *(nn.Linear(512, 784), nn.Sigmoid()),
    )
    critic = nn.Sequential(
        nn.Linear(784, 512), nn.LeakyReLU(0.2), nn.Linear(512, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1)
    )
    adam = {"optimizer": {"type": "Adam", "lr": 5e-4, "betas": [0.5, 0.999]}, "scheduler": None}
    phases = {"critic": critic_forward, "generator": generator_forward}
    optim = {name: {**adam, "modules": name} for name in phases}
    module = fulmen.Module(forward=phases, generator=generator, critic=critic, optim=optim)

    data = fulmen.DataModule(TensorDataset(*fashion_data.load(args, "train")), batch_size=128, drop_last=True)
    options = {"max_epochs": 1 if args.quick else 10, "devices": args.devices}
    result = fulmen.fit(
        module, data, run_dir=args.out, seed=0, callbacks=[fulmen.callbacks.EMA("generator", decay=0.99)], **options
    )
    if result.trainer.is_global_zero:
        samples = generator.eval()(torch.randn(64, NOISE)).detach().view(8, 8, 28, 28)
        imsave(args.out / "samples.png", samples.transpose(1, 2).reshape(224, 224), cmap="gray")
        print(f"samples are in {args.out / 'samples.png'}")


if __name__ == "__main__":
    main()
