"""A pytest plugin that runs every Trainer of one device on the GPU."""

from tests.device.moving import move_trainers

move_trainers(lambda: {"accelerator": "cuda", "devices": 1})
