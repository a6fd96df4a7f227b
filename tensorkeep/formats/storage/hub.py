"""Reach a repository of the Hugging Face Hub through huggingface_hub, at one commit.

The Hub allows few calls of its API. A commit never changes, so each folder is listed once, and a
file's bytes come from the address to which its first request was sent on.
"""

from __future__ import annotations

import importlib
import posixpath
import re
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from tensorkeep.errors import StorageError
from tensorkeep.formats.storage.base import Stat
from tensorkeep.formats.storage.object_store import DIRECTORY, Content, Guarantees, ObjectStore
from tensorkeep.formats.storage.retries import Setback, setback_of
from tensorkeep.formats.storage.url import Url

_LOGIN = "log in with `hf auth login`, set HF_TOKEN, or give the storage option token"
#: The base classes of what requests and httpx raise when a connection fails.
_LOST = {"TransportError", "ConnectionError", "Timeout", "ChunkedEncodingError"}
_READ_SECONDS = 30


class HubStore(ObjectStore):
    declared = Guarantees(atomic_replace=True)
    requirement = "huggingface_hub"

    def __init__(self, url: Url, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        self._commit: str | None = None
        #: What each folder that was listed holds, by its path in the repository.
        self._folders: dict[str, dict[str, Stat]] = {}
        self._addresses: dict[str, str] = {}

    def connect(self) -> Any:
        self._hub = hub = importlib.import_module("huggingface_hub")
        fs = hub.HfFileSystem(**self.options | {"skip_instance_cache": True})
        api, inner = hub.HfApi(fs.endpoint, fs.token), self.url.inner(self.url.path) or ""
        self.retries.service = api.endpoint
        try:
            found = self.ask(partial(fs.resolve_path, inner))
        except (FileNotFoundError, NotImplementedError) as error:
            problem = f"there is no such repository, or it is private. Check its name, or {_LOGIN}"
            if isinstance(error.__cause__, hub.errors.RevisionNotFoundError):
                problem = "the repository has no such revision. Check what follows the @"
            raise StorageError(f"{problem}.").at(self.url.path) from None
        self._entry = found.path_in_repo
        self._root = inner.removesuffix(self._entry).rstrip("/")
        self._repository = {"repo_id": found.repo_id, "repo_type": found.repo_type}
        self._branch = found.revision
        if self._commit is None:
            revision = self.options.get("revision") or found.revision
            self._commit = self.ask(
                partial(api.repo_info, **self._repository, revision=revision)
            ).sha
        return api

    def settled(self, options: dict[str, Any]) -> dict[str, Any]:
        own = options.get("hf", options)
        return options | {"hf": own | {"revision": self._commit or own.get("revision")}}

    def contains(self, inner: str) -> bool:
        self.client  # noqa: B018 (connecting finds the repository)
        return f"{inner}/".startswith(f"{self._root}/")

    def meaning(self, error: Exception) -> Exception:
        if (status := _status(error)) in (401, 403):
            return PermissionError(f"the Hub answered {status}: it is private or gated")
        return error

    def setback(self, error: Exception) -> Setback | None:
        if status := _status(error):
            headers = getattr(error, "response").headers  # noqa: B009
            reset = status == 429 and re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
            return Setback(True, int(reset[1])) if reset else setback_of(status, headers)
        if isinstance(error, self._hub.errors.OfflineModeIsEnabled):
            return None
        is_lost = _LOST & {each.__name__ for each in type(error).__mro__}
        return Setback(answered=False) if is_lost else super().setback(error)

    def advice(self, error: Exception) -> str:
        if isinstance(error, PermissionError):
            return f"Accept any terms on the repository's page, and {_LOGIN}."
        return super().advice(error)

    def _name(self, key: str) -> str:
        return key.removeprefix(self._root).lstrip("/")

    def _stat(self, name: str) -> Stat | None:
        folder, base = posixpath.split(name)
        return self._children(folder).get(base) if name else DIRECTORY

    def _children(self, folder: str) -> dict[str, Stat]:
        with self._lock:
            if folder not in self._folders and self._stat(folder) == DIRECTORY:
                self._list(folder)
            return self._folders.get(folder, {})

    def _list(self, folder: str) -> None:
        """Note what a folder holds: at or below the user's path, with all that lies deeper."""
        is_wanted = not self._entry or f"{folder}/".startswith(f"{self._entry}/")
        where = {"path_in_repo": folder or None, "revision": self._commit, **self._repository}
        listing = partial(self.client.list_repo_tree, recursive=is_wanted, **where)
        found: dict[str, dict[str, Stat]] = {folder: {}}
        for each in self.ask(lambda: list(listing())):
            parent, base = posixpath.split(each.path)
            is_file = hasattr(each, "blob_id")
            stat = Stat("file", each.size, tag=each.blob_id) if is_file else DIRECTORY
            found.setdefault(parent, {})[base] = stat
            while parent.startswith(folder) and parent != folder:
                parent, base = posixpath.split(parent)
                found.setdefault(parent, {})[base] = DIRECTORY
        self._folders |= found

    def stat(self, key: str) -> Stat | None:
        return self._stat(self._name(key))

    def names(self, key: str) -> list[str] | None:
        return list(self._children(self._name(key)))

    def get(self, key: str, start: int, stop: int, seen: Stat | None = None) -> tuple[bytes, Stat]:
        if (stat := self.stat(key)) is None or stat.kind != "file":
            raise FileNotFoundError(key)
        if start >= (stop := min(stop, stat.size)):
            return b"", stat
        return self.ask(partial(self._range, self._name(key), start, stop, stat.size)), stat

    def _range(self, name: str, start: int, stop: int, size: int) -> bytes:
        hub, api = self._hub, self.client
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        get, answer = partial(hub.get_session().get, timeout=_READ_SECONDS), None
        if address := self._addresses.get(name):
            answer = get(address, headers=headers)
        if answer is None or answer.status_code in (400, 401, 403, 404, 410):  # It has expired.
            where = {"revision": self._commit, "endpoint": api.endpoint, **self._repository}
            url = hub.hf_hub_url(filename=name, **where)
            answer = get(url, headers=hub.utils.build_hf_headers(token=api.token) | headers)
            if urlsplit(str(answer.url)).netloc != urlsplit(url).netloc:
                self._addresses[name] = str(answer.url)
        hub.utils.hf_raise_for_status(answer)
        data = bytes(answer.content)
        if answer.status_code == 200 and len(data) == size:
            return data[start:stop]
        if answer.headers.get("Content-Range") != f"bytes {start}-{stop - 1}/{size}":
            raise OSError("the server sent other bytes than were asked for")
        if len(data) != stop - start:
            raise ConnectionError("the answer was cut short")
        return data

    def put(self, key: str, content: Content, expected: Stat | None, mark: str = "") -> None:
        with self._lock:
            self.require(key, expected)
            self._change(key, partial(self.client.upload_file, path_or_fileobj=content))

    def delete(self, key: str) -> None:
        with self._lock:
            if self.stat(key):
                self._change(key, self.client.delete_file)

    def _change(self, key: str, commit: Any) -> None:
        """Make a commit on the URL's branch, and read that from now on."""
        where = {"path_in_repo": self._name(key), "revision": self._branch, **self._repository}
        self._commit = self.ask(partial(commit, **where)).oid
        self._folders, self._addresses = {}, {}


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
