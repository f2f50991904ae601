"""This file gives one way to read a folder, be it local or behind an fsspec URL."""

import contextlib
import os
import posixpath
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

import fsspec

from fulmen._support.text import without_credentials

T = TypeVar("T")
SECONDS_TO_ANSWER = 30


class Storage:
    """`Storage` stands for one folder. All names are relative to it, and none is read as a pattern."""

    def __init__(self, where: str | os.PathLike[str]) -> None:
        text = os.fspath(where).rstrip("/") or "/"
        protocol, has_protocol, rest = text.partition("://")
        self.is_local = not has_protocol or protocol in ("file", "local")
        self.shown = without_credentials(text) if has_protocol else text
        self._secrets = [] if self.shown == text else _secrets_in(rest)
        if self.is_local:
            self.fs, self.root = fsspec.filesystem("file"), str(Path(rest or text).expanduser().absolute())
            return
        options = {}
        if protocol in ("s3", "s3a") and "@" in rest:  # s3fs would take them for part of the bucket's name.
            key, _, secret = rest.rpartition("@")[0].partition(":")
            text, options = self.shown, {"key": unquote(key), "secret": unquote(secret)}
        try:
            self.fs, self.root = fsspec.core.url_to_fs(text, **options)
        except (ImportError, ValueError) as error:
            raise ValueError(f"{self.shown}: fsspec cannot open such a URL. {self.describe(error)}") from None

    def __str__(self) -> str:
        return self.shown

    def path(self, name: str) -> str:
        return posixpath.join(self.root, name) if name else self.root

    def inside(self, name: str) -> "Storage":
        inner = object.__new__(Storage)
        vars(inner).update(vars(self), root=self.path(name), shown=posixpath.join(self.shown, name))
        return inner

    def describe(self, error: BaseException) -> str:
        """Return an error's text without the URL's credentials, which a driver may quote."""
        text = without_credentials(f"{type(error).__name__}: {error}")
        for secret in self._secrets:
            text = text.replace(secret, "...")
        return text

    @contextlib.contextmanager
    def explained(self, what: str) -> Iterator[None]:
        """Turn any driver's error into an `OSError` that begins with `what` and has no credentials."""
        try:
            yield
        except Exception as error:  # noqa: BLE001  # Each driver has errors of its own.
            raise OSError(f"{what} {self.shown} ({self.describe(error)}).") from None

    def in_time(self, ask: Callable[[], T]) -> T:
        """Return what `ask` does, or raise if the store does not answer. Its driver may wait for ever."""
        answer: Future[T] = Future()

        def run() -> None:
            try:
                answer.set_result(ask())
            except Exception as error:  # noqa: BLE001
                answer.set_exception(error)

        threading.Thread(target=run, name="fulmen-store", daemon=True).start()
        if not wait([answer], SECONDS_TO_ANSWER).done:
            raise TimeoutError(f"no answer in {SECONDS_TO_ANSWER} seconds")
        return answer.result()

    def read(self, name: str) -> bytes | None:
        """Return a file's bytes, or None if there is no such file."""
        self.fs.invalidate_cache()
        try:
            return self.fs.cat_file(self.path(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:  # S3 says that of a missing file, to those who may not list the whole bucket.
            if posixpath.basename(name) in self.entries(posixpath.dirname(name)):
                raise
            return None

    def text(self, name: str) -> str:
        return (self.read(name) or b"").decode("utf-8-sig", "replace")

    def entries(self, name: str = "") -> dict[str, bool]:
        """Map each name directly in a folder to whether it is a folder itself."""
        self.fs.invalidate_cache()
        try:
            found = self.fs.ls(self.path(name), detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        own = (info for info in found if info["name"].rstrip("/") != self.path(name))
        return {posixpath.basename(info["name"].rstrip("/")): info["type"] == "directory" for info in own}

    def remove(self, name: str) -> None:
        """Delete a file or a whole folder, if it is there. fsspec's own `rm` would read the name as a pattern."""
        for file in self.fs.find(self.path(name)):
            self.fs.rm_file(file)
        with contextlib.suppress(OSError):  # An object store has no folders.
            self.fs.rmdir(self.path(name))

    def require_bucket(self) -> None:
        """Raise if the bucket is missing, which would otherwise look like an empty folder."""
        if self.fs.async_impl:
            with contextlib.suppress(PermissionError):  # It is there, and a policy allows only some of its prefixes.
                self.fs.ls(self.root.partition("/")[0])

    def download(self, name: str, target: Path, *, may_be_empty: bool = False) -> None:
        """Copy a file or a whole folder to `target`."""
        if not ((sources := self.fs.find(self.path(name))) or may_be_empty):
            raise FileNotFoundError(f"{name or self.shown} is missing")
        for source in sources:
            path = target / posixpath.relpath(source, self.path(name))
            path.parent.mkdir(parents=True, exist_ok=True)
            self.fs.get_file(source, str(path))


def _secrets_in(rest: str) -> list[str]:
    password, query = rest.rpartition("@")[0].partition(":")[2], rest.partition("?")[2]
    return [secret for text in (password, query) if text for secret in (text, unquote(text))]
