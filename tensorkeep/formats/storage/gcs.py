"""Google Cloud Storage, through gcsfs. This has never been run against the service."""

from __future__ import annotations

import importlib
import os
from typing import Any

from tensorkeep.formats.storage.object_store import CONTACT_SECONDS, DRIVER_RETRIES, ObjectStore

#: Each would send one of the two libraries somewhere else than the other.
_ENDPOINT_VARIABLES = ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL")


class GcsStore(ObjectStore):
    rooted = True
    requirement = "gcsfs"

    def connect(self) -> Any:
        fs = importlib.import_module("gcsfs").GCSFileSystem(**self.options)
        try:
            self.run(fs._info(self.url.host), CONTACT_SECONDS)
        except FileNotFoundError:
            raise OSError(f"there is no bucket {self.url.host!r}") from None
        except TimeoutError:
            raise
        except Exception:
            pass  # The right to read objects does not include the right to look at their bucket.
        return fs

    def kvstore(self, key: str) -> dict[str, Any] | None:
        # tensorstore can only find the application default credentials, and use Google's endpoint.
        if (
            set(self.options) - {"project", "token"}
            or getattr(self.fs.credentials, "method", None) != "google_default"
            or any(map(os.environ.get, _ENDPOINT_VARIABLES))
        ):
            return None
        bucket, _, path = key.partition("/")
        return {
            "driver": "gcs",
            "bucket": bucket,
            "path": path and path + "/",
            "gcs_request_retries": DRIVER_RETRIES,
        }
