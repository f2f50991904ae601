"""This file refuses a forward that gathers values from its samples in the module, where an update has several passes.

Every pass starts from the same buffers, and only the first one's changes are kept. That is right for a value that
forward overwrites, and for one that does not depend on the samples, such as a count of steps.
"""

import contextlib
from typing import Any

from torch import nn

from fulmen._support.batch import duplicate, join
from fulmen._support.compare import digest
from fulmen._support.names import listing
from fulmen.engine.batch import Batch
from fulmen.engine.counting import trial
from fulmen.engine.forward.pass_buffers import PassBuffers
from fulmen.engine.training import Training


def check_changes(training: Training, buffers: PassBuffers, batch: Batch) -> None:
    """Try forward once, twice, and on half of a pass, and compare what it leaves. All ranks must call this."""
    data = trial.batch_of_first_rank(training, batch.passes[0].data if batch.has_samples else None)
    if data is None:
        return
    gathered: list[str] = []
    data = training.runner.splitter.first_rows_of(data)
    with contextlib.suppress(Exception):
        once = _left_by(training, buffers, data)
        if not any(training.ranks.exchange(bool(once))):
            return
        twice = _left_by(training, buffers, data, data)
        by_half = dict.fromkeys(once, "")
        with contextlib.suppress(ValueError):
            size = training.runner.splitter.splittable_size(data)
            half = training.runner.splitter.rows_of(data, slice(size // 2, size))
            if size == 2:  # BatchNorm refuses a single row.
                half = join([half, duplicate(half)], [1, 1], [1, 1])
            by_half = _left_by(training, buffers, half)
        parameters = dict(training.module.named_parameters())
        for name, value in once.items():  # A parameter is not put back between the passes.
            findings = value != twice.get(name), value != by_half.get(name)
            if any(findings) if name in parameters else all(findings):
                gathered.append(name)
    if gathered := training.ranks.exchange(gathered)[0]:
        raise ValueError(
            f"global_batch_size: forward changes {listing(map(repr, gathered))}, and would do so for only a part of "
            "each update. Change it in the function of a fulmen.GlobalLoss, which gets all samples, or in "
            "on_train_batch_end. Initialize a layer from data before fit. Or use accumulate_grad_batches instead."
        )


def _left_by(training: Training, buffers: PassBuffers, *batches: Any) -> dict[str, str]:
    """Return a digest of each value that forward changes on these batches."""
    with trial.trying(training, keeps_parameters=True):
        with buffers.noting_changes() as changed:
            for data in batches:
                list(trial.outputs(training, data))
        rescaled = [one.weight for one in training.module.modules() if isinstance(one, nn.Embedding | nn.EmbeddingBag)]
        return {name: digest(one) for name, one in changed.items() if not any(one is weight for weight in rescaled)}
