"""Times examples/ppo.py against the same algorithm in a plain loop, and in Stable-Baselines3 if that is installed."""

import functools
import gc
import importlib.util
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from paired import arguments, hardware, in_turns, ratio, silence

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import ppo

UPDATES = 4000


class Networks(torch.nn.ModuleDict):
    device = torch.device("cpu")

    def log(self, name, value):
        self.latest = value


def with_fulmen():
    with tempfile.TemporaryDirectory() as folder:
        return ppo.train(Path(folder, "run"), UPDATES).actor


def plain_loop():
    torch.manual_seed(0)
    module, collect, done = Networks(ppo.networks()), ppo.Collector(), 0
    optimizer = torch.optim.Adam(module.parameters(), lr=ppo.RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, UPDATES)
    while done < UPDATES:
        with torch.no_grad():
            samples = collect(module, done)
        for _ in range(ppo.REUSE):
            for rows in torch.randperm(len(samples)).split(ppo.BATCH_SIZE):
                optimizer.zero_grad()
                ppo.forward(module, samples[rows], "fit")["loss"].backward()
                torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
                optimizer.step()
                schedule.step()
                done += 1
    return module.actor


def stable_baselines():
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    settings = {"n_steps": ppo.STEPS, "batch_size": ppo.BATCH_SIZE, "n_epochs": ppo.REUSE, "clip_range": ppo.CLIP}
    settings |= {"gamma": ppo.GAMMA, "gae_lambda": ppo.LAMBDA, "learning_rate": lambda left: left * ppo.RATE}
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", ppo.ENVIRONMENTS), seed=0, device="cpu", **settings)
    model.learn(UPDATES // ppo.REUSE * ppo.BATCH_SIZE)
    return torch.nn.Sequential(model.policy.mlp_extractor.policy_net, model.policy.action_net)


def seconds(loop, actors, name):
    gc.collect()  # Nobody pays for the garbage of the contender before.
    started = time.perf_counter()
    actors[name] = loop()
    return time.perf_counter() - started


def main():
    rounds = arguments(__doc__, rounds=15).parse_args().rounds
    silence()
    torch.set_num_threads(1)
    loops, actors = {"fulmen": with_fulmen, "plain loop": plain_loop}, {}
    if importlib.util.find_spec("stable_baselines3"):
        loops["Stable-Baselines3"] = stable_baselines
    contenders = {name: functools.partial(seconds, loop, actors, name) for name, loop in loops.items()}
    in_turns(contenders, 1)  # Late imports, such as Lightning's, are no part of a job.
    times = in_turns(contenders, rounds)
    for name, own in times.items():
        print(
            f"{name}: {statistics.median(own):.1f} s ({min(own):.1f} to {max(own):.1f}), "
            f"fulmen takes {ratio(times, 'fulmen', name):.2f} of it, mean return {ppo.mean_return(actors[name]):.0f}"
        )
    print(f"\n{hardware()}; median of {rounds} paired rounds")


if __name__ == "__main__":
    main()
