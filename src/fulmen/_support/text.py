"""Users' text on its way into a table, a picture or a message."""

import re

_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s]*:\S*|[^/\s]*)@")  # A secret may have a slash.
_QUERY = re.compile(r"(://[^\s?]*)\?\S*")


def printable(value: object) -> str:
    """One line, in which a newline or a terminal's escape code is spelled out."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_credentials(text: str) -> str:
    """Its URLs lose their user, password and query."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))
