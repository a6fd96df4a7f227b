"""Turn our errors and warnings into messages and an exit status."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import tensorkeep as tk


@contextmanager
def reporting() -> Iterator[set[str]]:
    """Give the warnings that have been shown, none of which is shown twice."""
    shown = set[str]()

    def show(message: object, *_: object, **__: object) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield shown
        except tk.CheckpointError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(1)
        except KeyboardInterrupt:  # Click would make that a failure like any other.
            sys.exit(130)
