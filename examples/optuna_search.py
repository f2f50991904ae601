"""An Optuna search over rate and width on Fashion-MNIST. Trials that fall behind are pruned."""

import fashion_data
import optuna
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import fulmen
from fulmen.callbacks import OptunaReporter, ReportMetrics


def forward(self, batch, stage):
    return {"loss": F.cross_entropy(self.net(batch[0]), batch[1])}


def objective(trial):
    rate, width = trial.suggest_float("lr", 1e-5, 1e-1, log=True), trial.suggest_int("width", 16, 256, log=True)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))
    result = fulmen.fit(
        fulmen.Module(forward=forward, net=net, optim={"type": "AdamW", "lr": rate}),
        data,
        run_dir=args.out / f"width={width}-lr={rate:.3g}",
        max_epochs=4,
        monitor="val_loss",
        callbacks=[ReportMetrics(OptunaReporter(trial, "val_loss"))],
        devices=1,  # With several, start one search on each.
    )
    return result.metrics["val_loss"]


if __name__ == "__main__":
    args = fashion_data.arguments(__doc__, "search", devices=False).parse_args()
    everything = TensorDataset(*fashion_data.load(args, "train"))
    held_out = len(everything) // 6
    data = fulmen.DataModule(
        TensorDataset(*everything[held_out:]), TensorDataset(*everything[:held_out]), batch_size=256
    )
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=optuna.pruners.MedianPruner(2))
    study.optimize(objective, n_trials=6 if args.quick else 16)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"pruned {len(pruned)} of {len(study.trials)}; best val_loss {study.best_value:.4f} with {study.best_params}")
