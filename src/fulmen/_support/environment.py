"""This file handles config values that come from the environment.

They may be secrets, so files and logs get them unresolved.
"""

import os
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any

from fulmen._support import messages

_REFERENCE = re.compile(r"\$\{oc\.env:\s*['\"]?(\w+)[^{}]*\}")


class Unresolved(str):
    """`Unresolved` marks a text whose `${oc.env:...}` is meant as a reference."""


def references_in(config: Any) -> dict[str, str]:
    """Map each text of a config that holds a variable's value to the same text with the reference in its place.

    Only OmegaConf configs have references, but they may lie inside dicts and lists.
    """
    omegaconf = sys.modules.get("omegaconf")
    if not (omegaconf and omegaconf.OmegaConf.is_config(config)):
        if not isinstance(config, Mapping | list | tuple):
            return {}
        members = config.values() if isinstance(config, Mapping) else config
        return {text: hidden for member in members for text, hidden in references_in(member).items()}
    to_container = omegaconf.OmegaConf.to_container
    # From the root, because one key may refer to another that refers to the variable.
    written = _REFERENCE.finditer("\n".join(_texts(to_container(config._get_root()))))
    references = {os.environ[match[1]]: match[0] for match in written if os.environ.get(match[1])}
    if not references:
        return {}
    values = re.compile("|".join(map(re.escape, sorted(references, key=len, reverse=True))))
    computed = set(_texts(to_container(config, resolve=True))) - set(_texts(to_container(config)))
    return {text: values.sub(lambda match: references[match[0]], text) for text in computed if values.search(text)}


def _texts(value: object) -> list[str]:
    """Return all strings among the values of nested dicts and lists."""
    if isinstance(value, str):
        return [value]
    if not isinstance(value, dict | list):
        return []
    members = value.values() if isinstance(value, dict) else value
    return [text for member in members for text in _texts(member)]


def references_among(value: object) -> list[str]:
    """Return the texts in nested dicts and lists that contain a reference."""
    return [text for text in _texts(value) if _REFERENCE.search(text)]


def unresolved_among(value: object) -> list[str]:
    """Return the texts in nested dicts and lists in which a reference has been put for a variable's value."""
    return [text for text in _texts(value) if isinstance(text, Unresolved)]


def replaced(value: Any, replacements: Mapping[str, str]) -> Any:
    """Return nested dicts and lists with each text that is a key of `replacements` replaced by its value."""
    if isinstance(value, dict):
        return {key: replaced(item, replacements) for key, item in value.items()}
    if isinstance(value, list):
        return [replaced(item, replacements) for item in value]
    return replacements.get(value, value) if isinstance(value, str) else value


def resolve(texts: Collection[str]) -> dict[str, str]:
    """Map each text to itself with its references filled in. One whose variable is not set stays as it is."""

    def value_of(match: re.Match[str]) -> str:
        from omegaconf import OmegaConf  # Slow to import.

        if match[1] not in os.environ and "," not in match[0]:
            messages.warn_once(f"hparams: the environment has no {match[1]}, so {match[0]} stays unresolved.")
            return match[0]
        return str(OmegaConf.create([match[0]])[0])

    return {text: _REFERENCE.sub(value_of, text) for text in texts}
