"""Users' text on its way into a table, a picture or a message."""

import re

_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s]*:\S*|[^/\s]*)@")  # A secret may have a slash.
_QUERY = re.compile(r"(://[^\s?]*)\?\S*")


def printable(value: object) -> str:
    """Return a value as one line of text, in which a newline or a terminal's escape code is spelled out."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_credentials(text: str) -> str:
    """Remove the user, the password and the query from each URL in a text."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))
