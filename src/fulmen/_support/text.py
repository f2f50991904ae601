"""This file prepares users' text for a table, a picture or a message."""

import re

_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s]*:\S*|[^/\s]*)@")  # A secret may have a slash.
_QUERY = re.compile(r"(://[^\s?]*)\?\S*")


def printable(value: object) -> str:
    """Return a value as one line of text, in which a newline or a terminal's escape code is spelled out."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def as_column_name(name: str) -> str:
    """Return a name as one line that no spreadsheet takes for a formula. `from_column_name` gives it back."""
    text = "".join(c if c.isprintable() else f"\\u{{{ord(c):x}}}" for c in name.replace("\\u{", "\\u{5c}u{"))
    return f"'{text}" if re.match(r"'*\s*[=+@-]", text) else text


def from_column_name(text: str) -> str:
    text = text[1:] if re.match(r"'+\s*[=+@-]", text) else text
    return re.sub(r"\\u\{([0-9a-f]{1,6})\}", lambda match: chr(min(int(match[1], 16), 0x10FFFF)), text)


def without_credentials(text: str) -> str:
    """Remove the user, the password and the query from each URL in a text."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))
