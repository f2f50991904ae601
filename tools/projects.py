"""Trains the modules of public projects, unedited: `python tools/projects.py [NAME ...]`, or `make projects`.

Each is trained twice without randomness, by Lightning's Trainer and by `fulmen.fit`. Then it is trained with dropout
and shuffling, killed twice by SIGKILL and resumed, and compared with an unbroken run.
"""

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import lightning
import loguru
import numpy as np
import pandas as pd
import torch
from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader

import fulmen

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step})

    def log_hyperparams(self, params):
        pass


def loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def forecasting(is_noisy):
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    frame = pd.DataFrame({"time": np.tile(np.arange(30), 3), "series": np.repeat(list("abc"), 30)})
    frame["value"] = np.sin(frame["time"] / 3) + np.random.rand(90)
    rows = TimeSeriesDataSet(
        frame, "time", "value", ["series"], max_encoder_length=8, max_prediction_length=2,
        static_categoricals=["series"], time_varying_unknown_reals=["value"],
    )  # fmt: skip
    module = TemporalFusionTransformer.from_dataset(rows, hidden_size=8, dropout=0.2 * is_noisy, learning_rate=0.01)
    data = rows.to_dataloader(train=is_noisy, batch_size=12), rows.to_dataloader(train=False, batch_size=32)
    return module, data, {"gradient_clip_val": 0.1}


def chemprop(is_noisy):
    from chemprop import data, models, nn

    smiles = [f"{'C' * length}{group}" for length in range(1, 7) for group in ("O", "N", "Cl", "C(=O)O", "c1ccccc1")]
    rows = data.MoleculeDataset([data.MoleculeDatapoint.from_smi(one, np.random.rand(1)) for one in smiles])
    passing = nn.BondMessagePassing(d_h=16, dropout=0.2 * is_noisy)
    module = models.MPNN(passing, nn.MeanAggregation(), nn.RegressionFFN(input_dim=16, hidden_dim=16), batch_norm=True)
    return module, (data.build_dataloader(rows, 6, shuffle=is_noisy), data.build_dataloader(rows, 8, shuffle=False)), {}


def scvi_tools(is_noisy):
    import scvi

    cells = scvi.data.synthetic_iid(batch_size=25, n_genes=20)
    scvi.model.SCVI.setup_anndata(cells, batch_key="batch")
    model = scvi.model.SCVI(cells, n_hidden=16, n_latent=4, dropout_rate=0.2 * is_noisy)
    module = scvi.train.TrainingPlan(model.module, n_epochs_kl_warmup=2, reduce_lr_on_plateau=True)
    scvi.settings.seed = 0
    splitter = scvi.dataloaders.DataSplitter(model.adata_manager, train_size=0.8, batch_size=8)
    if is_noisy:
        return module, (splitter,), {}
    model.module.register_forward_pre_hook(lambda *_: torch.manual_seed(0) and None)  # A VAE draws even so.
    splitter.setup()
    return module, (loader(list(splitter.train_dataloader())), splitter.val_dataloader()), {}


def gluonts(is_noisy):
    from gluonts.dataset.common import ListDataset
    from gluonts.torch import DeepAREstimator

    series = ListDataset([{"start": "2020-01-01", "target": np.random.rand(60)} for _ in range(7)], freq="D")
    estimator = DeepAREstimator(
        "D", 4, hidden_size=8, dropout_rate=0.2 * is_noisy, lags_seq=[1, 2], batch_size=4, num_batches_per_epoch=5
    )
    module, rows = estimator.create_lightning_module(), estimator.create_transformation().apply(series)
    train = estimator.create_training_data_loader(rows, module)
    return (
        module,
        (train if is_noisy else loader(list(train)), estimator.create_validation_data_loader(rows, module)),
        {},
    )


def rl4co(is_noisy):
    from rl4co.envs import TSPEnv
    from rl4co.models import AttentionModel

    policy = {"embed_dim": 16, "num_encoder_layers": 1, "num_heads": 2}
    policy["train_decode_type"] = "sampling" if is_noisy else "greedy"
    module = AttentionModel(
        TSPEnv(generator_params={"num_loc": 6}), baseline="exponential", policy_kwargs=policy, batch_size=4,
        train_data_size=20, val_data_size=8, test_data_size=8,
    )  # fmt: skip
    # It draws new problems after each epoch, which it gets to see only with reloads.
    return module, (), {"reload_dataloaders_every_n_epochs": int(is_noisy)}


def replay(is_noisy):
    from replay.data import FeatureHint, FeatureType
    from replay.data.nn import PandasSequentialDataset, TensorFeatureInfo, TensorSchema
    from replay.models.nn.sequential.sasrec import SasRec, SasRecTrainingDataset

    item = TensorFeatureInfo(
        "item", FeatureType.CATEGORICAL, is_seq=True, feature_hint=FeatureHint.ITEM_ID, cardinality=12, embedding_dim=8
    )
    schema = TensorSchema(item)
    users = pd.DataFrame({"user": range(20), "item": [np.random.randint(12, size=3 + user % 5) for user in range(20)]})
    rows = SasRecTrainingDataset(PandasSequentialDataset(schema, "user", "item", users), max_sequence_length=6)
    module = SasRec(schema, block_count=1, hidden_size=8, max_seq_len=6, dropout_rate=0.2 * is_noisy)
    return module, (DataLoader(rows, batch_size=4, shuffle=is_noisy),), {}


PROJECTS = {
    "pytorch-forecasting": forecasting,
    "gluonts": gluonts,
    "chemprop": chemprop,
    "scvi-tools": scvi_tools,
    "rl4co": rl4co,
    "replay-rec": replay,
}


def build(project, *, is_noisy):
    lightning.seed_everything(0, verbose=False)
    module, data, flags = PROJECTS[project](is_noisy)
    lightning.seed_everything(0, verbose=False)
    return module, data, {"max_epochs": 3, "log_every_n_steps": 1, **flags}


def distance_from_lightning(project):
    """Returns the largest differences in a weight and in a logged value, and how many values were logged."""
    (theirs, data, flags), their_log, our_log = build(project, is_noisy=False), Rows(), Rows()
    lightning.Trainer(logger=their_log, enable_checkpointing=False, **QUIET, **flags).fit(theirs, *data)
    ours, data, flags = build(project, is_noisy=False)
    fulmen.fit(ours, *data, run_dir="run", seed=0, logger=our_log, **QUIET, **flags)
    assert [sorted(row) for row in our_log.rows] == [sorted(row) for row in their_log.rows]
    pairs = zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True)
    weights = max((one.double() - other.double()).abs().max().item() for one, other in pairs if one.numel())
    rows = zip(our_log.rows, their_log.rows, strict=True)
    values = [abs(one[name] - other[name]) / max(1, abs(other[name])) for one, other in rows for name in one]
    return weights, max(values), len(values)


class KillAt(lightning.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.strategy.checkpoint_io.wait()
            os.kill(os.getpid(), signal.SIGKILL)


def train_with_noise(project, run_dir, killed_at):
    be_quiet()
    module, data, flags = build(project, is_noisy=True)
    fulmen.fit(module, *data, run_dir=run_dir, seed=0, save_every=2, callbacks=[KillAt(killed_at)], **QUIET, **flags)


def resumes_to_the_bit(project):
    for run_dir, killed_at in (("whole", None), ("killed", 5), ("killed", 9), ("killed", None)):
        process = multiprocessing.get_context("spawn").Process(
            target=train_with_noise, args=(project, run_dir, killed_at)
        )
        process.start()
        process.join()
        assert process.exitcode == (-signal.SIGKILL if killed_at else 0), process.exitcode
    files = ("model.safetensors", "metrics.csv")
    return all(Path("whole", name).read_bytes() == Path("killed", name).read_bytes() for name in files)


def be_quiet():
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    loguru.logger.remove()
    loguru.logger.add(sys.stderr, level="WARNING", format="{message}")


def main(projects):
    be_quiet()
    is_sound = True
    for project in projects:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            weights, values, count = distance_from_lightning(project)
            is_exact = resumes_to_the_bit(project)
        print(
            f"{project}: weights within {weights:.0e} of Lightning's, {count} logged values within {values:.0e}; "
            f"killed twice, it ends with {'the same' if is_exact else 'OTHER'} bits"
        )
        is_sound &= is_exact and max(weights, values) < 1e-4
    return is_sound


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or PROJECTS))
