"""Reach S3 and compatible services through s3fs, and give tensorstore the same access."""

from __future__ import annotations

import os
import re
import threading
import weakref
from typing import Any

from tensorkeep.formats.storage.base import Stat
from tensorkeep.formats.storage.object_store import (
    CONTACT_SECONDS,
    DIRECTORY,
    DRIVER_RETRIES,
    HiddenError,
    ObjectStore,
)

_PART_BYTES = 8 << 20
_MAX_PARTS = 10_000
_DEFAULT_CONFIG = {
    "connect_timeout": 4,
    "max_pool_connections": 32,
    "retries": {"mode": "standard", "total_max_attempts": 2},
}

#: The options whose effect tensorstore can be given too. With any other, s3fs moves the data.
_SHARED_OPTIONS = {
    *("key", "secret", "token", "username", "password", "anon", "profile", "session"),
    *("endpoint_url", "use_ssl", "requester_pays", "region_name"),
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
    *("connect_timeout", "read_timeout", "retries", "max_pool_connections", "max_concurrency"),
    *("skip_instance_cache", "use_listings_cache", "listings_expiry_time", "default_block_size"),
}
_ADVICE = {
    "NoSuchBucket": "Check the bucket's name and the endpoint, or make the bucket.",
    "InvalidAccessKeyId": "Check the credentials: the service does not know this access key.",
    "SignatureDoesNotMatch": "Check the credentials: the secret does not fit the access key.",
    "ExpiredToken": "Renew the credentials.",
    "NoCredentialsError": "Give key and secret in storage_options, or anon=True for a public one.",
}

#: A client takes a while to make. fsspec's own cache would not notice a change of environment.
_clients: dict[str, Any] = {}
_key_files: weakref.WeakKeyDictionary[Any, _KeyFile] = weakref.WeakKeyDictionary()
_KEPT_CLIENTS = 8


class S3Store(ObjectStore):
    rooted = True
    requirement = "s3fs"
    _endpoint = ""

    def connect(self) -> Any:
        import s3fs
        from fsspec.utils import tokenize

        environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        token = tokenize(os.getpid(), environment, self.options)
        if (fs := _clients.get(token)) is None:
            config = _DEFAULT_CONFIG | (self.options.get("config_kwargs") or {})
            own = {"config_kwargs": config, "skip_instance_cache": True}
            fs = s3fs.S3FileSystem(**self.options | own)
            fs.retries = 2  # Each of these is several of botocore's.
            _clients[token] = fs
            for old in list(_clients)[:-_KEPT_CLIENTS]:
                _clients.pop(old, None)
        self._endpoint = self.run(fs.set_session()).meta.endpoint_url
        self._check_bucket(fs)
        return fs

    def _check_bucket(self, fs: Any) -> None:
        """Raise if the endpoint, the bucket or the credentials are wrong.

        Only a listing tells those from a file that is not there.
        """
        inner = self.url.inner(self.url.path) or ""
        request = {"Bucket": self.url.host, "Prefix": inner.partition("/")[2], "MaxKeys": 1}
        try:
            answer = self.run(fs._call_s3("list_objects_v2", **request), CONTACT_SECONDS)
        except OSError as error:
            if _code(error) == "AccessDenied":  # Its objects may still be readable.
                return
            if not isinstance(error, FileNotFoundError):
                raise
            if _code(error) == "NoSuchBucket":
                raise OSError(f"there is no bucket {self.url.host!r}") from error.__cause__
            answer = {}
        if "Name" not in answer and "KeyCount" not in answer:
            raise OSError("the endpoint does not answer as S3 does")

    def advice(self, error: Exception) -> str:
        if isinstance(error, PermissionError):
            usual = "Check the credentials and what they may do in this bucket."
        else:
            usual = "Check the endpoint, storage_options and the network."
        where = f" The endpoint is {self._endpoint}" if self._endpoint else ""
        return _ADVICE.get(_code(error), usual) + where

    def _call(self, method: str, key: str, **arguments: Any) -> Any:
        bucket, _, name = key.partition("/")
        return self.fs._call_s3(method, Bucket=bucket, Key=name, **arguments)

    def _list(self, key: str, **arguments: Any) -> dict[str, Any]:
        bucket, _, prefix = key.partition("/")
        request = self.fs._call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **arguments)
        try:
            return dict(self.run(request))
        except PermissionError as error:
            if _code(error) == "AccessDenied":
                raise HiddenError("access is denied") from None
            raise

    def stat(self, key: str) -> Stat | None:
        if "/" not in key:
            return DIRECTORY
        if len(os.fsencode(key.partition("/")[2])) > 1023 or re.search("[\0\ud800-\udfff]", key):
            return None  # Text from a checkpoint that no object could be called.
        try:
            return _stat(self.run(self._call("head_object", key)))
        except FileNotFoundError:
            pass
        except PermissionError:
            first = self._list(key, MaxKeys=1).get("Contents", [])
            if [each["Key"] for each in first] == [key.partition("/")[2]]:
                raise
        try:
            below = self._list(key + "/", Delimiter="/", MaxKeys=1)
        except HiddenError:
            return None
        return DIRECTORY if below.get("Contents") or below.get("CommonPrefixes") else None

    def names(self, key: str) -> list[str] | None:
        names: list[str] = []
        more: dict[str, str] = {}
        while True:
            try:
                page = self._list(key + "/", Delimiter="/", **more)
            except HiddenError:
                return None
            names += [each["Key"].rpartition("/")[2] for each in page.get("Contents", [])]
            names += [each["Prefix"].split("/")[-2] for each in page.get("CommonPrefixes", [])]
            if not page.get("IsTruncated"):
                return names
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def get(self, key: str, start: int, stop: int) -> tuple[bytes, Stat]:
        async def fetch(request: Any) -> tuple[bytes | Exception, Stat]:
            answer = await request
            try:
                return await answer["Body"].read(), _stat(answer)
            except Exception as error:  # botocore tries again only until the body begins.
                return error, _stat(answer)
            finally:
                answer["Body"].close()

        for _ in range(3):
            try:
                request = self._call("get_object", key, Range=f"bytes={start}-{stop - 1}")
                data, stat = self.run(fetch(request))
            except OSError as error:
                if _code(error) != "InvalidRange":
                    raise
                return b"", _stat(self.run(self._call("head_object", key)))
            if isinstance(data, bytes):
                return data, stat
        assert isinstance(data, Exception)
        raise data

    def put(self, key: str, data: bytes, *, replace: bool) -> None:
        condition = {} if replace else {"IfNoneMatch": "*"}
        self._send(self._call("put_object", key, Body=data, **condition))

    def upload(self, key: str, local: str, *, replace: bool) -> None:
        part = max(_PART_BYTES, -(-os.path.getsize(local) // _MAX_PARTS))
        mode = "overwrite" if replace else "create"
        self._send(self.fs._put_file(local, key, chunksize=part, max_concurrency=6, mode=mode))

    def _send(self, request: Any) -> None:
        try:
            self.run(request)
        except OSError as error:
            if _code(error) in ("PreconditionFailed", "ConditionalRequestConflict"):
                raise FileExistsError from None
            raise

    def delete(self, key: str) -> None:
        self.run(self._call("delete_object", key))

    def kvstore(self, key: str) -> dict[str, Any] | None:
        options = dict(self.options)
        for nested in ("client_kwargs", "config_kwargs"):
            options |= options.pop(nested, None) or {}
        if set(options) - _SHARED_OPTIONS or os.environ.get("AWS_CA_BUNDLE"):
            return None
        client = self.run(self.fs.set_session())
        if (credentials := self._credentials(client)) is None:
            return None
        bucket, _, path = key.partition("/")
        spec = {
            "driver": "s3",
            "bucket": bucket,
            "path": path and path + "/",
            "requester_pays": bool(options.get("requester_pays")),
            "aws_credentials": credentials,
            "s3_request_retries": DRIVER_RETRIES,
        }
        # At Amazon's own endpoint, both libraries find the bucket's region for themselves.
        if not re.fullmatch(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com", self._endpoint):
            region = client.meta.region_name
            spec["endpoint"] = self._endpoint.rstrip("/")
            spec["aws_region"] = "us-east-1" if region in (None, "aws-global") else region
        return spec

    def _credentials(self, client: Any) -> dict[str, str] | None:
        """Return botocore's credentials as a tensorstore spec, or None if that is impossible.

        tensorstore then searches for none of its own.
        """
        if self.fs.anon:
            return {"type": "anonymous"}
        found = getattr(getattr(client, "_request_signer", None), "_credentials", None)
        if found is None:
            return None
        keys = self.run(found.get_frozen_credentials())
        values = {
            "aws_access_key_id": keys.access_key,
            "aws_secret_access_key": keys.secret_key,
            "aws_session_token": keys.token or None,
        }
        if all(os.environ.get(name.upper()) == value for name, value in values.items()):
            return {"type": "environment"}
        if not hasattr(os, "memfd_create") or re.search(r"\s", "".join(map(str, values.values()))):
            return None
        with self._lock:
            file = _key_files.get(self.fs) or _key_files.setdefault(self.fs, _KeyFile())
        return file.holding(values)


class _KeyFile:
    """An AWS credentials file that exists only in memory.

    tensorstore takes keys only from the environment or a file, and these must not reach a disk.
    """

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("tensorkeep")
        # Should a spec outlive this file, whatever gets its number next has no such profile.
        self._profile = f"tensorkeep{os.urandom(8).hex()}"
        self._text = ""
        self._lock = threading.Lock()
        weakref.finalize(self, os.close, self._descriptor)

    def holding(self, values: dict[str, str | None]) -> dict[str, str]:
        """Write `values` to the file, and return the tensorstore spec that points to it."""
        lines = [f"{name} = {value}\n" for name, value in values.items() if value]
        text = f"[{self._profile}]\n{''.join(lines)}"
        with self._lock:
            if text != self._text:  # Temporary keys are renewed.
                os.ftruncate(self._descriptor, os.pwrite(self._descriptor, text.encode(), 0))
                self._text = text
        path = f"/proc/self/fd/{self._descriptor}"
        files = {"credentials_file": path, "config_file": path}
        return {"type": "profile", "profile": self._profile, **files}


def _stat(answer: dict[str, Any]) -> Stat:
    size = answer.get("ContentRange", "").rpartition("/")[2] or answer["ContentLength"]
    modified = answer["LastModified"].timestamp() if "LastModified" in answer else 0
    return Stat("file", int(size), modified, answer.get("ETag"))


def _code(error: BaseException) -> str:
    """Return S3's name for a failure. s3fs wraps botocore's errors in OSErrors."""
    for each in (error, error.__cause__):
        response = getattr(each, "response", None)
        if isinstance(response, dict):
            return str(response.get("Error", {}).get("Code"))
    return type(error).__name__
