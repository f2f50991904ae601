"""A script for torchrun. On two nodes it waits at step 7, for the test to kill one."""

import sys
import time
from pathlib import Path

import lightning
import torch.distributed as dist
from torch import nn

import fulmen
from tests.helpers import classifier, mlp
from tests.run.stops import FLAGS, Augmented


class Wait(lightning.Callback):
    def on_train_start(self, trainer, module):
        while sys.argv[1] == "elastic" and trainer.world_size == 1 and not Path("waiting").exists():
            time.sleep(0.1)  # The other node is late. torchrun starts this one again when it comes.

    def on_train_batch_start(self, trainer, *_):
        while trainer.world_size == 2 and trainer.global_step == 7:
            Path("waiting").touch()
            dist.barrier()  # It fails once the other is gone.
            time.sleep(0.1)


if __name__ == "__main__":
    module = classifier(net=nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2), mlp()))
    data = fulmen.DataModule(Augmented(60), batch_size=4, global_batch_size=12)
    options = {"seed": 0, "save_every": 2, "max_epochs": 3, "deterministic": True, "callbacks": Wait()}
    fulmen.fit(module, data, run_dir=sys.argv[1], **options, **FLAGS)
