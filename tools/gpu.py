"""Everything that needs a GPU, in under eight minutes and without a network. It goes on past a failure.

make wheels  # On a machine with a network. Then copy the checkout, with its folder "wheels".
make gpu     # Writes gpu-report.md.
"""

import argparse
import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Beside these the machine needs torch and NumPy; for some steps also transformers, scikit-learn, matplotlib or pyarrow.
COMPILED = ("psutil", "pyyaml", "safetensors", "sqlalchemy", "xxhash")
PURE = (
    *("fsspec", "lightning", "lightning-utilities", "loguru", "omegaconf", "packaging", "prettytable", "tabulate"),
    *("torchmetrics", "tqdm", "wcwidth", "iniconfig", "pluggy", "pygments", "pytest", "pytest-timeout", "schedulefree"),
    *("accelerate", "alembic", "colorlog", "datasets", "dill", "mako", "multiprocess", "optuna", "peft"),
)
SECONDS = 465
CLOTHES = ("--quick", "--data", ".")
EXAMPLES = {
    **dict.fromkeys(("continual", "fashion_mnist", "gan", "simclr", "optuna_search"), CLOTHES),
    **dict.fromkeys(("digits", "equation", "sweep", "bad_images"), ()),
    "from_yaml": (ROOT / "examples/digits.yaml",),
    "language_model": (ROOT / "docs/concepts.md", "--model", "tiny", "--quick", "--lora"),
    "muon_transformer": ("--quick",),
    "pretrain": ("--quick", "--devices", "1"),
}


def gather_wheels():
    pip = [sys.executable, "-m", "pip"]
    options = ["--quiet", "--no-deps", "-c", ROOT / "constraints.txt"]
    target = [
        "--python-version=3.12",
        "--only-binary=:all:",
        *(f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "2014")),
    ]
    subprocess.run([*pip, "download", *options, *target, "--dest", ROOT / "wheels", *COMPILED, *PURE], check=True)
    runtime = "antlr4-python3-runtime==4.9.3"  # omegaconf's. PyPI has only its source.
    subprocess.run([*pip, "wheel", *options, "--wheel-dir", ROOT / "wheels", runtime], check=True)
    print(f"wheels: {sum(path.stat().st_size for path in (ROOT / 'wheels').iterdir()) / 1e6:.0f} MB")


def unpack_missing(site):
    """The machine's own packages stay as they are."""
    for wheel in (ROOT / "wheels").glob("*.whl"):
        if not any(importlib.metadata.distributions(name=wheel.name.partition("-")[0])):
            zipfile.ZipFile(wheel).extractall(site)


def checks():
    """The longest first."""
    pytest = ["-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider", "--rootdir", ROOT]
    pytest += ["-m", "gpu", ROOT / "tests/test_gpu.py", ROOT / "tests/data/test_fetching.py", "-k"]
    tests = {
        "gpu tests": "not placement",
        "gpu tests of updates": "placement and not callbacks",
        "gpu tests of callbacks": "placement and callbacks",
    }
    examples = {f"example {name}": [ROOT / f"examples/{name}.py", *arguments] for name, arguments in EXAMPLES.items()}
    return {name: [*pytest, selection] for name, selection in tests.items()} | examples


def benchmarks(device):
    options = ["--device", device, "--rounds", "1"]
    return [{name: [ROOT / f"benchmarks/{name}.py", *options]} for name in ("step_time", "jobs")]


def run(name, command, folder, environment, deadline):
    if (started := time.monotonic()) >= deadline:
        return name, "NOT RUN", 0, ""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen([sys.executable, "-u", *command], **options)
        try:
            result = "passed" if process.wait(deadline - started) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            result = "OUT OF TIME"
        log.seek(0)
        tail = "".join(log.readlines()[-(12 if result == "passed" else 80) :])
    print(f"{name}: {result}", flush=True)
    return name, result, time.monotonic() - started, tail


def run_all(folder, device):
    started, site = time.monotonic(), Path(folder, "site")
    unpack_missing(site)
    paths = os.pathsep.join(map(str, (ROOT / "src", ROOT, site)))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Else every step would compile the unpacked wheels again.

    def run_steps(steps, at_once, share_of_time):
        in_folder = partial(run, folder=folder, environment=environment, deadline=started + share_of_time * SECONDS)
        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(in_folder, steps, steps.values()))

    stand_ins = "from tests.stand_ins import *; write_clothes(); write_tiny_model()"
    results = run_steps({"stand-ins for the examples' data": ["-c", stand_ins]}, 1, 0.2)
    results += run_steps(checks(), min(8, os.cpu_count()), 0.65)
    steps, jobs = benchmarks(device)
    if device == "cuda":  # A benchmark needs the card to itself.
        return results + run_steps(steps, 1, 0.81) + run_steps(jobs, 1, 1)
    return results + run_steps(steps | jobs, 2, 1)  # A rehearsal's figures do not count.


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wheels", action="store_true", help="only gather them")
    parser.add_argument("--device", default="cuda", help="cpu rehearses it; the gpu tests are then skipped")
    args = parser.parse_args()
    if args.wheels:
        return gather_wheels()
    import torch

    if args.device == "cuda" and not torch.cuda.is_available():
        return "torch sees no CUDA device. To rehearse on the CPU: make gpu DEVICE=cpu"
    with tempfile.TemporaryDirectory() as folder:
        results = run_all(folder, args.device)
    machine = torch.cuda.get_device_name() if args.device == "cuda" else "the CPU"
    lines = [f"# On {machine}, torch {torch.__version__}, Python {sys.version.split()[0]}", ""]
    lines += ["| step | result | seconds |", "|---|---|---|", *(f"| {n} | {r} | {s:.0f} |" for n, r, s, _ in results)]
    lines += [f"\n## {name}\n\n````\n{tail}````" for name, _, _, tail in results]
    Path(ROOT, "gpu-report.md").write_text("\n".join(lines) + "\n")
    return any(result != "passed" for _, result, *_ in results)


if __name__ == "__main__":
    sys.exit(main())
