"""A network learns the solution of a differential equation with LBFGS, from the equation and no solved points.

The damped oscillator u'' + 2 d u' + (w^2 + d^2) u = 0, with u(0) = 1 and u'(0) = -d, is solved by exp(-d t) cos(w t).
"""

import argparse

import torch
from torch import nn

import fulmen

DAMPING, FREQUENCY = 1.0, 10.0


def solution(net, t):
    """Any output of the network meets the initial conditions."""
    return 1 - DAMPING * t + t**2 * net(4 * t - 2)


def derivative(u, t):
    return torch.autograd.grad(u.sum(), t, create_graph=True)[0]


def forward(self, batch, stage):
    t = batch.clone().requires_grad_()
    u = solution(self.net, t)
    velocity = derivative(u, t)
    residual = (derivative(velocity, t) + 2 * DAMPING * velocity) / (FREQUENCY**2 + DAMPING**2) + u
    return {"loss": residual.square().mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    args = parser.parse_args()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)).double()
    lbfgs = {"type": "LBFGS", "line_search_fn": "strong_wolfe", "tolerance_change": 0}
    module = fulmen.Module(forward=forward, net=net, optim={"optimizer": lbfgs, "scheduler": None})
    t = torch.linspace(0, 1, 128, dtype=torch.float64)[:, None]
    data = fulmen.DataModule(t, batch_size=len(t) // args.devices)  # LBFGS needs the same points at every step.
    result = fulmen.fit(module, data, run_dir="runs/equation", seed=0, max_epochs=30, devices=args.devices)
    if result.trainer.is_global_zero:
        t = torch.linspace(0, 1, 1001, dtype=torch.float64)[:, None]
        error = solution(net.cpu(), t) - torch.exp(-DAMPING * t) * torch.cos(FREQUENCY * t)
        print(f"largest error: {error.abs().max():.6f}")


if __name__ == "__main__":
    main()
