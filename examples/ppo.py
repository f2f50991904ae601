"""PPO on gymnasium's CartPole. Kill it and start it again: the environments and the round go on where they were."""

import argparse
from pathlib import Path

import gymnasium
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical
from torch.utils.data import TensorDataset

import fulmen

ENVIRONMENTS, STEPS, REUSE, BATCH_SIZE, RATE = 16, 64, 10, 256, 1e-3
GAMMA, LAMBDA, CLIP = 0.98, 0.8, 0.2


def networks():
    def mlp(outputs):
        return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))

    return {"actor": mlp(2), "critic": mlp(1)}


class Collector:
    """Plays `STEPS` steps in each environment. Episodes run on from one round into the next."""

    def __init__(self):
        self.environments = gymnasium.make_vec("CartPole-v1", ENVIRONMENTS)
        self.environments.reset(seed=0)

    def __call__(self, module, number):
        games, rows, returns = self.environments, [], []
        for _ in range(STEPS):
            state, is_live = torch.tensor(games.state.T, dtype=torch.float32), ~games.prev_done
            policy = Categorical(logits=module.actor(state.to(module.device)).float().cpu())
            action = policy.sample()
            following, _, has_fallen, is_cut, _ = games.step(action.numpy())
            returns += games.steps[has_fallen | is_cut].tolist()
            outcome = map(torch.tensor, (following, has_fallen, has_fallen | is_cut, is_live))
            rows.append((state, action, policy.log_prob(action), *outcome))
        state, action, log_prob, following, has_fallen, is_over, is_live = map(torch.stack, zip(*rows, strict=True))
        value, next_value = module.critic(torch.stack([state, following]).to(module.device))[..., 0].float().cpu()
        advantage = 1 + GAMMA * next_value * ~has_fallen - value
        for step in reversed(range(STEPS - 1)):
            advantage[step] += GAMMA * LAMBDA * ~is_over[step] * advantage[step + 1]
        if returns:
            module.log("return", sum(returns) / len(returns))
        # The step after an episode's end only resets its environment.
        return TensorDataset(*(column[is_live] for column in (state, action, log_prob, advantage, advantage + value)))

    def state_dict(self):
        return {name: getattr(self.environments, name) for name in ("state", "steps", "prev_done", "np_random")}

    def load_state_dict(self, state):
        for name, value in state.items():
            setattr(self.environments, name, value)


def forward(self, batch, stage):
    state, action, old_log_prob, advantage, target = batch
    ratio = (Categorical(logits=self.actor(state)).log_prob(action) - old_log_prob).exp()
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return {"loss": 0.5 * F.mse_loss(self.critic(state)[:, 0], target) - gain.mean()}


def train(run_dir, updates):
    torch.manual_seed(0)
    optim = {"optimizer": {"type": "Adam", "lr": RATE}, "scheduler": "LinearLR"}
    module = fulmen.Module(forward=forward, optim=optim, **networks())
    data = fulmen.DataModule(fulmen.Rollouts(Collector(), reuse=REUSE), batch_size=BATCH_SIZE)
    fulmen.fit(module, data, run_dir=run_dir, max_steps=updates, gradient_clip_val=0.5, save_every=500, devices=1)
    return module


@torch.no_grad()
def mean_return(actor, episodes=100):
    games = gymnasium.make_vec("CartPole-v1", episodes)
    state, _ = games.reset(seed=1)
    returns, is_over = torch.zeros(episodes), torch.zeros(episodes, dtype=torch.bool)
    while not is_over.all():
        state, _, has_fallen, is_cut, _ = games.step(actor(torch.tensor(state)).argmax(1).numpy())
        returns, is_over = returns + ~is_over, is_over | torch.tensor(has_fallen | is_cut)
    return returns.mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds")
    args = parser.parse_args()
    trained = train(Path("runs", "ppo-quick" if args.quick else "ppo"), 400 if args.quick else 4000)
    print(f"mean return {mean_return(trained.actor):.1f}")
