"""The public names, the order of imports, and that importing changes nothing."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys

import lightning
import pytest

import fulmen
from tests.helpers import ROOT

SOURCE = ROOT / "src/fulmen"
LAYERS = ["_support", "optim", "data", "checkpoint", "run_folder", "engine", "module", "callbacks", "run"]
LAYERS += ["checking", "explaining", "continual", "browsing", "__main__"]
METHODS = {
    "Module": ["compile", "load_from_checkpoint", "on_history_load", "on_update_start", "on_update_end"],
    "ModelUpdater": ["update"],
    "Run": ["load_into"],
    "CheckpointWriter": ["wait"],
    "EMA": ["copy_to", "applied"],
    "Callback": ["on_before_update", "on_after_update", "on_metrics"],
    "Context": [
        "log",
        "flush_log",
        "all_gather",
        "grad_norm",
        "recompute_loss",
        "read_monitor",
        "request_checkpoint",
        "during_evaluation",
        "evaluation_weights",
    ],
    "Update": ["skip"],
    "Listener": ["vote", "final_metrics", "reset", "state_dict", "load_state_dict"],
    "TrainableCallback": ["forward"],
}


def parameters_of(value):
    if value is fulmen.callbacks.Update:  # Only fulmen makes one.
        return []
    parameters = inspect.signature(value).parameters.values()
    return [one.replace(annotation=one.empty) for one in parameters if one.name not in ("self", "misspelt")]


def signature_of(name, value):
    return name + re.sub(r"<object object at \w+>", "...", str(inspect.Signature(parameters_of(value))))


def public_callables():
    for package in (fulmen, fulmen.optim, fulmen.callbacks):
        for name in package.__all__:
            if not inspect.ismodule(value := getattr(package, name)):
                yield f"{package.__name__}.{name}", value
                yield from ((f"{name}.{method}", getattr(value, method)) for method in METHODS.get(name, ()))


def test_the_reference_lists_the_public_names():
    index = (ROOT / "docs/reference/index.md").read_text()
    packages = dict(section.split("\n", 1) for section in index.split("\n## ")[1:])
    classes = dict(re.findall(r"^- `(\w+)`:(.*(?:\n  .*)*)", packages.pop("Methods and attributes"), re.M))
    names, members = (
        {f"{owner}.{name}" for owner, text in owners.items() for name in re.findall(r"`(\w+)`", text)}
        for owners in (packages, classes)
    )
    assert names == {name for name, _ in public_callables()} - members


def arguments_of(signature):
    """The positional ones with their defaults, the keyword-only ones, and whether it takes any other keyword."""
    found = ast.parse(f"def _({signature.partition('(')[2]}: ...").body[0].args
    positional = [argument.arg for argument in found.args], list(map(ast.unparse, found.defaults))
    keywords = {a.arg: d and ast.unparse(d) for a, d in zip(found.kwonlyargs, found.kw_defaults, strict=True)}
    return positional, keywords, found.kwarg is not None


@pytest.mark.parametrize("path", sorted((ROOT / "tests/released").glob("signatures-*.txt")), ids=lambda path: path.name)
def test_every_call_of_a_released_signature_still_works(path):
    now = {name: signature_of(name, value) for name, value in public_callables()}
    for released in path.read_text().splitlines()[1:]:
        positional, keywords, takes_more = arguments_of(released)
        found = arguments_of(now[released.partition("(")[0]])
        (names, defaults), (names_now, defaults_now) = positional, found[0]
        assert (names_now, found[2]) == (names, takes_more), released
        assert defaults_now[len(defaults_now) - len(defaults) :] == defaults, released  # More may have one now.
        changed = {name for name, default in keywords.items() if default not in (None, found[1][name])}
        assert changed <= {"on_change"}, released  # The changelog has its upgrade step.
        added = [found[1][name] for name in found[1].keys() - keywords.keys()]
        assert None not in added and not (added and released.startswith("fulmen.Module(")), released


def test_the_module_takes_no_name_away_from_its_users():
    """`Module(**attributes)` takes any keyword that the Module does not have."""
    released = (ROOT / "tests/released/module-names-0.1.0.txt").read_text().splitlines()[1:]
    names = set(dir(fulmen.Module())) - set(dir(lightning.LightningModule()))
    assert {name for name in names if not name.startswith("_")} <= set(released)


def test_every_public_callable_documents_its_arguments():
    documented = {name: (inspect.getdoc(value) or "", parameters_of(value)) for name, value in public_callables()}
    documented.pop("fulmen.Result")  # Its fields have their own.
    missing = [
        f"{name}: {word}"
        for name, (text, parameters) in documented.items()
        for word in ["", *(parameter.name for parameter in parameters)]
        if not re.search(rf"\b{word}\b", text)
    ]
    assert missing == []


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


def test_no_import_goes_in_a_circle():
    files = {path.relative_to(SOURCE).with_suffix("").parts: path for path in SOURCE.rglob("*.py")}
    needs = {
        name: {found for parts in imports_of(path) for found in (tuple(parts), tuple(parts[:-1])) if found in files}
        for name, path in files.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(files)


def test_built_in_callbacks_use_only_what_a_users_own_could():
    """The two base classes build parts of their own from the engine's classes. Nothing reads the engine's fields."""
    may_build = {
        "scoring.py": {"Evaluation", "StepOutput", "parts_of_batch", "PassPlan"},
        "trainable.py": {"CallbackLoop", "Learner", "output"},
    }
    for path in SOURCE.glob("callbacks/**/*.py"):
        for parts in (parts for parts in imports_of(path) if parts[0] == "engine"):
            is_public = parts[1] == "callback" and parts[2] in fulmen.callbacks.__all__
            assert is_public or may_build.get(path.name, set()).intersection(parts), (path.name, parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.match("_(?!_|foreach)", node.attr):
                assert ast.unparse(node.value) in ("self", "other", "c"), (path.name, ast.unparse(node))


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
from fulmen import *
attributes_after, settings_after = everything()
assert settings == settings_after
assert not [key for key in attributes if attributes_after[key] != attributes[key]]
"""


def test_importing_changes_nothing_for_other_code():
    assert subprocess.run([sys.executable, "-c", UNTOUCHED], check=False).returncode == 0


def test_the_lowest_constraints_are_the_allowed_versions():
    allowed = set(re.findall(r'"([\w-]+)>=([\d.]+)', (ROOT / "pyproject.toml").read_text().partition("[project]")[2]))
    assert set(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "constraints-lowest.txt").read_text(), re.M)) == allowed
