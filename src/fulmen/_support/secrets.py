"""This file finds the secrets in settings, so that no file or logger gets them.

A secret is the value of an environment variable whose name marks one, the password in a URL, or a text under a key such
as `hf_token`, `api_key` or `password`.
"""

import argparse
import copy
import dataclasses
import functools
import os
import re
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from fulmen._support.environment import Unresolved

_WORDS = r"secret|password|passwd|pwd|passphrase|credentials?|(api|access|secret|private|license|signing)_?key|apikey"
_SERVICES = "hf|hub|huggingface|api|access|auth|bearer|refresh|session|github|gh|gitlab|wandb|slack|oauth|secret|ci|job"
_SECRET_KEY = re.compile(rf"(^|_)({_WORDS}|({_SERVICES})_?token|(wandb|openai|aws|hf)_key)s?$|^(token|authorization)$")
_MAY_BE_SECRET_KEY = re.compile(r"(^|_)token$")  # As in `image_token`. The value decides.
_LOOKS_SECRET = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w.=+/-]{16,}")
_AFTER_ITS_NAME = re.compile(r"(?<![\w?&;])(-{0,2}([a-zA-Z][\w-]*)=)(\S+)")  # As in a command line or a DSN.
_SECRET_VARIABLE = re.compile(rf"(^|_)({_WORDS}|pass|token|(?P<is_vague>key))s?(_|$)")
_OF_A_VOCABULARY = re.compile(r"(^|_)(pad|bos|eos|unk|sep|cls|mask|start|end|stop|special|max|num|min)(_\w+)?_tokens?")
_PASSWORD_IN_URL = re.compile(r"(://[^/\s:@]*):\S+@")  # It may have a slash.
_TOKEN_IN_URL = re.compile(r"(https?://)[^/\s:@]{12,}@")
_IN_QUERY = re.compile(r"([?&;](?:\w*(?:token|secret|password|signature|credential)|(?:api_?)?key|sig)=)[^&\s]+", re.I)
_SHORTEST = 8  # A shorter value of a variable would be found in harmless texts too.


def left_out(settings: Any) -> Any:
    """Return the settings with None for each secret. Within a longer text, it is cut out."""
    variables = _secret_variables()
    return _changed(settings, "", lambda key, text: _hidden(key, text, variables, refers=False))


def are_in(name: str, value: object) -> bool:
    """Say whether a value with this name is or holds a secret."""
    return left_out({name: value})[name] is not value


def as_references(settings: Any) -> Any:
    """Do as `left_out`, but put `${oc.env:NAME}` in the place of a variable's value."""
    variables = _secret_variables()
    return _changed(settings, "", lambda key, text: _hidden(key, text, variables, refers=True))


def _words_of(name: object) -> str:
    return re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()).strip("_")


def _secret_variables() -> Mapping[str, str]:
    """Map their values, longest first, to their names. Each save asks, and decoding the environment is slow."""
    undecoded = getattr(os.environ, "_data", os.environ)
    return _find_secret_variables(tuple(undecoded.items()))


@functools.lru_cache(maxsize=1)
def _find_secret_variables(_environment: object) -> dict[str, str]:
    """Search the environment, whose present state is the cache's key. PWD and the paths of key files are no secrets."""
    found = {
        value: name
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST
        and not value.startswith(("/", "~"))
        and (mark := _SECRET_VARIABLE.search(_words_of(name)))
        if not _OF_A_VOCABULARY.search(_words_of(name))
        if not (mark["is_vague"] and re.fullmatch(r"[a-z_]{1,19}", value) and not _SECRET_KEY.search(_words_of(name)))
    }
    return {value: found[value] for value in sorted(found, key=len, reverse=True)}


def _hidden(key: object, text: str, variables: Mapping[str, str], *, refers: bool) -> str | None:
    if "${oc.env:" in text:
        return text
    shown = text
    for value, name in variables.items():
        shown = shown.replace(value, f"${{oc.env:{name}}}" if refers else "...")
    if refers and shown != text:
        return Unresolved(shown)
    if text in variables or _is_secret_under(key, text):
        return None
    shown = _AFTER_ITS_NAME.sub(lambda one: f"{one[1]}..." if _is_secret_under(one[2], one[3]) else one[0], shown)
    shown = _TOKEN_IN_URL.sub(r"\1", shown)
    shown = _IN_QUERY.sub(r"\1...", _PASSWORD_IN_URL.sub(r"\1@", shown)) if "://" in shown else shown
    return text if shown == text else shown


def _is_secret_under(key: object, text: str) -> bool:
    words = _words_of(str(key).rpartition(".")[2])
    if _SECRET_KEY.search(words) or re.fullmatch("((db|database|smtp|mail|user|admin)_)?pass", words):
        return bool(text)
    return bool(_MAY_BE_SECRET_KEY.search(words) and _LOOKS_SECRET.fullmatch(text))


def _changed(value: Any, key: object, change: Callable[[object, str], str | None]) -> Any:
    """Apply `change` to every text. Whatever holds no secret is returned itself, and the rest is copied."""
    omegaconf = sys.modules.get("omegaconf")
    if isinstance(value, str):
        return change(key, value)
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        plain = omegaconf.OmegaConf.to_container(value)
        return value if (new := _changed(plain, key, change)) is plain else omegaconf.OmegaConf.create(new)
    if type(value) in (list, tuple):
        flags = [item if isinstance(item, str) and re.fullmatch(r"--[\w-]+", item) else key for item in value]
        items = [_changed(item, flag, change) for item, flag in zip(value, [key, *flags], strict=False)]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    is_record = isinstance(value, argparse.Namespace | types.SimpleNamespace) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type)
    )
    if not (isinstance(value, dict) or (is_record and hasattr(value, "__dict__"))):
        return value
    fields = vars(value) if is_record else value
    changes = {name: new for name, old in fields.items() if (new := _changed(old, name, change)) is not old}
    if changes:
        value = copy.copy(value)
        (vars(value) if is_record else value).update(changes)
    return value
