"""A pytest plugin that runs every Trainer of one device on the device of backend.cpp.

python -m pytest -p tests.device.second tests/engine
"""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
import traceback
import types
from pathlib import Path

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

from fulmen.optim import optimizers
from tests.device.moving import move_trainers

SOURCE, TORCH = Path(__file__).with_name("backend.cpp"), Path(torch.__file__).parent
waits = []  # Where each one came from.
settings = []  # Of the generator's seed or state.


def built():
    key = hashlib.sha256(SOURCE.read_bytes() + f"{TORCH} {torch.__version__}".encode()).hexdigest()[:12]
    if not (library := SOURCE.parent / "__pycache__" / f"backend-{key}.so").exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            flags = [
                "-std=c++20",
                "-shared",
                "-fPIC",
                f"-I{TORCH}/include",
                f"-L{TORCH}/lib",
                f"-Wl,-rpath,{TORCH}/lib",
            ]
            subprocess.run(["c++", SOURCE, "-o", f"{folder}/new.so", *flags, "-ltorch_cpu", "-lc10"], check=True)
            Path(folder, "new.so").replace(library)
    return library


@ctypes.CFUNCTYPE(None)
def note_wait():
    frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
    own = next((frame for frame in frames if "/fulmen/" in frame.filename), frames[0])
    waits.append(f"{Path(own.filename).name}:{own.lineno}")


def register():
    generator, module = torch.Generator(), types.ModuleType("torch.second")
    ctypes.CDLL(str(built())).start(ctypes.c_void_p(generator._cdata), note_wait)

    def set_generator(setter, value, *_):
        settings.append(setter.__name__)
        setter(value)

    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda _: None,
        _is_in_bad_fork=lambda: False,
        manual_seed=functools.partial(set_generator, generator.manual_seed),
        manual_seed_all=functools.partial(set_generator, generator.manual_seed),
        get_rng_state=lambda *_: generator.get_state(),
        set_rng_state=functools.partial(set_generator, generator.set_state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    torch.utils.rename_privateuse1_backend("second")
    torch._register_device_module("second", module)
    for kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        optimizers._FUSED_ON[kind] += ("second",)
    return torch.device("second", 0)


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device == DEVICE


DEVICE = register()
move_trainers(lambda: {"accelerator": Accelerator(), "devices": 1, "strategy": SingleDeviceStrategy(DEVICE)})
