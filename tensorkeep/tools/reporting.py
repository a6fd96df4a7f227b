"""Turn our errors and warnings into messages and an exit status."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import tensorkeep as tk


@contextmanager
def reporting() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        try:
            yield
        except tk.CheckpointError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(1)
        except KeyboardInterrupt:  # Click would make that a failure like any other.
            sys.exit(130)
