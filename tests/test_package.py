"""The public names, the order of imports, and that importing changes nothing."""

import ast
import inspect
import re
import subprocess
import sys

import fulmen
from tests.helpers import ROOT

SOURCE = ROOT / "src/fulmen"
LAYERS = ["_support", "optim", "data", "checkpoint", "engine", "module", "callbacks", "run", "continual"]
METHODS = {
    "Module": ["compile", "load_from_checkpoint", "on_history_load", "on_update_start", "on_update_end"],
    "ModelUpdater": ["update"],
    "CheckpointWriter": ["wait"],
    "EMA": ["copy_to"],
    "Listener": ["vote", "final_metrics", "reset", "state_dict", "load_state_dict"],
    "TrainableCallback": ["forward"],
}


def signature_of(name, value):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name not in ("self", "misspelt")
    ]
    return name + re.sub(r"<object object at \w+>", "...", str(inspect.Signature(parameters)))


def public_signatures():
    for package in (fulmen, fulmen.optim, fulmen.callbacks):
        for name in package.__all__:
            if not inspect.ismodule(value := getattr(package, name)):
                yield signature_of(f"{package.__name__}.{name}", value)
                yield from (
                    signature_of(f"{name}.{method}", getattr(value, method)) for method in METHODS.get(name, ())
                )


def test_the_public_names_and_signatures_are_those_of_the_reference():
    """What is listed there is released: add to it, and never take away or reorder."""
    listed = re.findall(r"^\| `([\w.]+\(.*?\))` \|", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(public_signatures())


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fulmen"):
            yield from (f"{node.module}.{alias.name}".split(".")[1:] for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".")[1:] for alias in node.names if alias.name.startswith("fulmen."))


def test_imports_point_only_down_the_layers():
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}:
        layer = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        assert all(LAYERS.index(parts[0]) <= LAYERS.index(layer) for parts in imports_of(path)), path


def test_no_callback_imports_another():
    for path in set(SOURCE.glob("callbacks/**/*.py")) - {SOURCE / "callbacks/__init__.py"}:
        assert all(parts[1] == "_shared" for parts in imports_of(path) if parts[0] == "callbacks"), path


UNTOUCHED = """
import logging, signal, sys
import lightning, loguru, torch, torchmetrics

def everything():
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] in ("lightning", "torchmetrics")]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    owners = [*classes, torch.nn.Module, torch.optim.Optimizer, torch.utils.data.DataLoader]
    found = {(owner, name): id(value) for owner in owners for name, value in vars(owner).items()}
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    return found, [handlers, repr(loguru.logger), list(logging.root.handlers), torch.get_rng_state().tolist()]

attributes, settings = everything()
import fulmen
attributes_after, settings_after = everything()
assert settings == settings_after
assert not [key for key in attributes if attributes_after[key] != attributes[key]]
"""


def test_importing_changes_nothing_for_other_code():
    assert subprocess.run([sys.executable, "-c", UNTOUCHED], check=False).returncode == 0
