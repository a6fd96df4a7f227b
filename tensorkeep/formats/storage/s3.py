"""Reach S3 and compatible services through s3fs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tensorkeep.formats.storage.base import Stat
from tensorkeep.formats.storage.object_store import (
    ANY,
    CONDITIONAL,
    DIRECTORY,
    MARK,
    PART_BYTES,
    Content,
    HiddenError,
    ObjectStore,
    ResentError,
    in_parts,
    part_of,
    size_of,
)
from tensorkeep.formats.storage.retries import Setback, setback_of
from tensorkeep.formats.storage.url import Url

_DEFAULT_CONFIG = {"connect_timeout": 4, "max_pool_connections": 32}
#: These pass, though their status does not say so. A completed upload can even fail with 200.
_PASSING = (
    *("ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "IncompleteBody"),
    *("BadDigest", "XAmzContentSHA256Mismatch", "SlowDown", "InternalError", "Throttling"),
)
_ADVICE = {
    "NoSuchBucket": "Check the bucket's name and the endpoint, or make the bucket.",
    "InvalidAccessKeyId": "Check the credentials: the service does not know this access key.",
    "SignatureDoesNotMatch": "Check the credentials: the secret does not fit the access key.",
    "ExpiredToken": "Renew the credentials.",
    "NoCredentialsError": "Give key and secret in storage_options, or anon=True for a public one.",
}
_SETTINGS_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}

#: A client takes a while to make. fsspec's own cache would not notice new keys or settings.
_clients: dict[str, Any] = {}
_KEPT_CLIENTS = 8


class S3Store(ObjectStore):
    declared = CONDITIONAL
    requirement = "s3fs"
    resends = True
    _endpoint = ""

    def __init__(self, url: Url, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        self._entry = url.inner(url.path) or ""
        if url.tail:
            self.options["version_aware"] = True
            self.read_only = "a version of an object can only be read"
            self.declared = replace(CONDITIONAL, listing=False)  # It may have been deleted since.

    def connect(self) -> Any:
        self._renew()
        self._endpoint = self._fs.connect().meta.endpoint_url
        self._bucket, prefix, _ = self._fs.split_path(self._entry)
        self.retries.service = self._endpoint, self._bucket
        given = (self.options.get("config_kwargs") or {}).get("retries") or {}
        self.retries.attempts = (
            given.get("total_max_attempts")
            or ("max_attempts" in given and given["max_attempts"] + 1)
            or self._fs.session.get_config_variable("max_attempts")
        )
        self._check_bucket(prefix)
        return self._fs

    def _renew(self) -> None:
        """Take s3fs's client for the present keys and settings, set to try each request once."""
        import s3fs
        from fsspec.utils import tokenize

        environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        files = _settings_files()
        token = tokenize(os.getpid(), environment, files, self.options)
        if (fs := _clients.get(token)) is None:
            config: dict[str, Any] = _DEFAULT_CONFIG | (self.options.get("config_kwargs") or {})
            mode = {name: x for name, x in (config.get("retries") or {}).items() if name == "mode"}
            config = config | {"retries": mode | {"total_max_attempts": 1}}
            own = {"config_kwargs": config, "skip_instance_cache": True}
            fs = _clients[token] = s3fs.S3FileSystem(**self.options | own)
            fs.retries = 1
            for old in list(_clients)[:-_KEPT_CLIENTS]:
                _clients.pop(old, None)
        self._fs, self._files = fs, files

    def _check_bucket(self, prefix: str) -> None:
        """Raise if the endpoint, the bucket or the credentials are wrong.

        Only a listing tells those from a file that is not there.
        """
        try:
            answer = next(self._pages(_folder(prefix), MaxKeys=1))
        except HiddenError:  # Its objects may still be readable.
            return
        except FileNotFoundError:
            answer = {}
        if "Name" not in answer and "KeyCount" not in answer:
            raise OSError("the endpoint does not answer as S3 does")

    def contains(self, inner: str) -> bool:
        return super().contains(inner) and self.client.split_path(inner)[0] == self._bucket

    def meaning(self, error: Exception) -> Exception:
        code, status = _code(error), _answer(error).get("HTTPStatusCode")
        if code == "NoSuchBucket":
            return OSError(f"there is no bucket {self._bucket!r}")
        if code == "NotImplemented" or status == 501:
            return NotImplementedError(str(error))
        if status == 412:
            return FileExistsError(str(error))
        if code in ("AccessDenied", "403"):
            return HiddenError(f"access is denied ({str(error).rstrip('.')})")
        # s3fs makes built-in errors of some that mean nothing of the kind.
        is_misnamed = isinstance(error, FileNotFoundError | FileExistsError) and status != 404
        return OSError(str(error)) if is_misnamed else error

    def setback(self, error: Exception) -> Setback | None:
        import aiohttp
        from botocore import exceptions, parsers

        answer = _answer(error)
        status = 503 if _code(error) in _PASSING else answer.get("HTTPStatusCode")
        if status:
            return setback_of(status, answer.get("HTTPHeaders"))
        lost = (
            *(exceptions.HTTPClientError, exceptions.ConnectionError, aiohttp.ClientError),
            *(exceptions.IncompleteReadError, parsers.ResponseParserError),
        )
        return Setback(answered=False) if isinstance(error, lost) else super().setback(error)

    def advice(self, error: Exception) -> str:
        if isinstance(error, PermissionError):
            usual = "Check the credentials and what they may do in this bucket."
        else:
            usual = "Check the endpoint, storage_options and the network."
        where = f" The endpoint is {self._endpoint}" if self._endpoint else ""
        return _ADVICE.get(_code(error), usual) + where

    def _request(self, method: str, **arguments: Any) -> Any:
        """Send a request once, and once more if it is refused and the keys have been renewed."""
        payer = {"RequestPayer": "requester"} if self.options.get("requester_pays") else {}
        arguments |= {"Bucket": self._bucket, **payer}
        files = self._files
        try:
            return self._fs.call_s3(method, timeout=self.retries.timeout(), **arguments)
        except OSError as error:
            if _answer(error).get("HTTPStatusCode") not in (400, 403) or _settings_files() == files:
                raise
        self._renew()
        return self._fs.call_s3(method, **arguments)

    def _call(self, method: str, **arguments: Any) -> Any:
        return self.ask(partial(self._request, method, **arguments))

    def _name(self, key: str) -> str:
        return str(self.client.split_path(key)[1])

    def _object(self, key: str) -> dict[str, str]:
        """Return the arguments that name an object to be read. A version is the URL's own."""
        version = self.url.tail.partition("=")[2] if key == self._entry else ""
        return {"Key": self._name(key), **({"VersionId": version} if version else {})}

    def _pages(self, prefix: str, **arguments: Any) -> Iterator[dict[str, Any]]:
        """List a prefix. Any page may be empty, though more follow."""
        while True:
            yield (page := self._call("list_objects_v2", Prefix=prefix, Delimiter="/", **arguments))
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def _listed(self, prefix: str, **arguments: Any) -> Iterator[str]:
        for page in self._pages(prefix, **arguments):
            yield from (each["Key"] for each in page.get("Contents", []))
            yield from (each["Prefix"][:-1] for each in page.get("CommonPrefixes", []))

    def stat(self, key: str) -> Stat | None:
        if not (name := self._name(key)):
            return DIRECTORY
        if len(os.fsencode(name)) > 1023 or re.search("[\0\ud800-\udfff]", name):
            return None  # Text from a checkpoint that no object could be called.
        try:
            return _stat(self._call("head_object", **self._object(key)))
        except FileNotFoundError:
            with suppress(HiddenError):
                return DIRECTORY if any(self._listed(name + "/", MaxKeys=1)) else None
            return None
        except HiddenError:
            # The right to list one prefix does not turn 403 into 404.
            if any(self._listed(name + "/", MaxKeys=1)):
                return DIRECTORY
            if name in self._listed(name):
                raise PermissionError("access is denied") from None
            return None

    def names(self, key: str) -> list[str] | None:
        with suppress(HiddenError):
            return [each.rpartition("/")[2] for each in self._listed(_folder(self._name(key)))]
        return None

    def get(self, key: str, start: int, stop: int, seen: Stat | None = None) -> tuple[bytes, Stat]:
        named = self._object(key)

        async def read(body: Any) -> bytes:
            async with body:
                return bytes(await body.read())

        def fetch() -> tuple[bytes, Stat]:
            answer = self._request("get_object", Range=f"bytes={start}-{stop - 1}", **named)
            data = self.run(read(answer["Body"]))
            return data if "ContentRange" in answer else data[start:stop], _stat(answer)

        try:
            return self.ask(fetch)
        except OSError as error:
            if _code(error) != "InvalidRange":
                raise
            return b"", _stat(self._call("head_object", **named))

    def put(self, key: str, content: Content, expected: Stat | None, mark: str = "") -> None:
        name, usual = self._name(key), self.options.get("s3_additional_kwargs") or {}
        made = {
            "Key": name,
            **({"Metadata": usual.get("Metadata", {}) | {MARK: mark}} if mark else {}),
        }
        if (size := size_of(content)) <= 2 * PART_BYTES:
            self._commit(key, expected, "put_object", Body=part_of(content, 0, size), **made)
            return
        upload = {
            "Key": name,
            "UploadId": self._call("create_multipart_upload", **made)["UploadId"],
        }

        def send(number: int, data: bytes) -> dict[str, Any]:
            answer = self._call("upload_part", PartNumber=number, Body=data, **upload)
            return {"PartNumber": number, "ETag": answer["ETag"]}

        try:
            parts = {"Parts": in_parts(content, send)}
            self._commit(
                key, expected, "complete_multipart_upload", MultipartUpload=parts, **upload
            )
        except BaseException as error:
            with suppress(Exception):
                self._call("abort_multipart_upload", **upload)
            if _code(error) == "NoSuchUpload":  # It is complete, or a conflict has ended it.
                raise ResentError(key) from None
            raise

    def _commit(self, key: str, expected: Stat | None, method: str, **arguments: Any) -> None:
        """Send the request that makes an object, with its condition if the service takes that."""
        guarantee = "compare_and_swap" if expected else "exclusive_create"
        if expected != ANY and getattr(self.guarantees, guarantee):
            condition = {"IfMatch": expected.tag} if expected else {"IfNoneMatch": "*"}
            request = partial(self._request, method, **arguments, **condition)
            if self._send_conditional(key, expected, request):
                return
            self.give_up(guarantee)
        self.require(key, expected)
        self._call(method, **arguments)

    def _send_conditional(
        self, key: str, expected: Stat | None, request: Callable[[], object]
    ) -> bool:
        """Make a conditional write, or return False if the service cannot check the condition.

        Some services refuse every If-Match, since they compare it without its quotes. One refusal
        does not show that: an ETag is a hash, so a file that rivals changed and changed back seems
        untouched. Each write has its own mark, so it takes a second refusal under the same mark.
        """
        marks = set()
        for _ in range(2):
            try:
                self.send(request)
                return True
            except NotImplementedError:
                return False
            except FileNotFoundError as error:
                if _code(error) != "NoSuchKey":
                    raise
                raise FileExistsError(key) from None
            except FileExistsError:
                if not expected or self.stat(key) != expected:
                    raise
                marks.add(self.mark_of(key))
                if len(marks) > 1:
                    raise
        return False

    def copy(self, source: str, key: str) -> bool:
        name, origin = self._name(key), {"Bucket": self._bucket, "Key": self._name(source)}
        self._call("copy_object", Key=name, CopySource=origin)
        return True

    def mark_of(self, key: str) -> str | None:
        with suppress(FileNotFoundError):
            found = self._call("head_object", Key=self._name(key)).get("Metadata", {})
            return {name.lower(): str(value) for name, value in found.items()}.get(MARK)
        return None

    def delete(self, key: str) -> None:
        self._call("delete_object", Key=self._name(key))

    def unfinished_uploads(self, key: str) -> list[tuple[float, Callable[[], object]]]:
        name = self._name(key)
        abort = partial(self._call, "abort_multipart_upload", Key=name)
        return [
            (each["Initiated"].timestamp(), partial(abort, UploadId=each["UploadId"]))
            for each in self._call("list_multipart_uploads", Prefix=name).get("Uploads", [])
            if each["Key"] == name
        ]


def _folder(name: str) -> str:
    """Return the prefix of what lies in a directory. A directory bucket lists no other kind."""
    return name and name + "/"


def _settings_files() -> list[object]:
    """Return a value that changes when a file with AWS keys or settings is rewritten."""
    found: list[object] = []
    for variable, default in _SETTINGS_FILES.items():
        with suppress(OSError):
            status = os.stat(os.path.expanduser(os.environ.get(variable, default)))
            found.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return found


def _stat(answer: dict[str, Any]) -> Stat:
    size = answer.get("ContentRange", "").rpartition("/")[2] or answer["ContentLength"]
    modified = answer["LastModified"].timestamp() if "LastModified" in answer else 0
    return Stat("file", int(size), modified, answer.get("ETag"))


def _response(error: BaseException | None) -> dict[str, Any]:
    """Return botocore's account of a failure, which s3fs wraps in an OSError."""
    while error is not None and not isinstance(getattr(error, "response", None), dict):
        error = error.__cause__
    return getattr(error, "response", {})


def _answer(error: BaseException) -> dict[str, Any]:
    return dict(_response(error).get("ResponseMetadata", {}))


def _code(error: BaseException) -> str:
    """Return S3's name for a failure."""
    return str(_response(error).get("Error", {}).get("Code") or type(error).__name__)
