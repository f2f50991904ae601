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
    **dict.fromkeys(("digits", "equation", "sweep"), ()),
    **dict.fromkeys(("fashion_mnist", "gan", "simclr", "optuna_search", "continual"), CLOTHES),
    "from_yaml": (ROOT / "examples/digits.yaml",),
    "language_model": (ROOT / "docs/module.md", "--model", "tiny", "--quick", "--lora"),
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


def steps():
    pytest = ["-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider", "--rootdir", ROOT]
    yield "gpu tests", [*pytest, "-m", "gpu", ROOT / "tests/test_gpu.py", ROOT / "tests/data/test_fetching.py"]
    yield (
        "stand-ins for the examples' data",
        ["-c", "from tests.stand_ins import *; write_clothes(); write_tiny_model()"],
    )
    for name, arguments in EXAMPLES.items():
        yield f"example {name}", [ROOT / f"examples/{name}.py", *arguments]


def benchmarks(device):
    yield "step benchmark", [ROOT / "benchmarks/step_time.py", "--device", device, "--rounds", "1"]
    yield "job benchmark", [ROOT / "benchmarks/jobs.py", "--device", device, "--rounds", "1"]


def start(command, folder, environment):
    log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
    options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log, "start_new_session": True}
    return subprocess.Popen([sys.executable, *command], **options), log, time.monotonic()


def finish(name, process, log, started, deadline):
    try:
        result = "passed" if process.wait(max(0, deadline - time.monotonic())) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        result = "OUT OF TIME"
    log.seek(0)
    print(f"{name}: {result}", flush=True)
    tail = "".join(log.readlines()[-(12 if result == "passed" else 80) :])
    return name, result, time.monotonic() - started, tail


def run_all(folder, device):
    started, site = time.monotonic(), Path(folder, "site")
    unpack_missing(site)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT / "src", ROOT, site))),
        "HF_HUB_OFFLINE": "1",
    }
    environment |= {"OMP_NUM_THREADS": "1"}

    def run(name, command, deadline):
        return finish(name, *start(command, folder, environment), started + deadline)

    (_, tests), *examples = steps()
    testing = start(tests, folder, environment)  # Beside the examples. Only the benchmarks need the machine alone.
    results = [run(name, command, 0.62 * SECONDS) for name, command in examples]
    results.insert(0, finish("gpu tests", *testing, started + 0.62 * SECONDS))
    shares = zip(benchmarks(device), (0.81, 1), strict=True)
    return results + [run(name, command, share * SECONDS) for (name, command), share in shares]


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
