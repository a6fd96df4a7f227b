"""Import modules only when they are needed: NumPy, frameworks and the packages of extras."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import FailedPreconditionError
from tensorkeep.text import install_hint

__all__ = ["loaded", "np", "require"]


def require(module: str, purpose: str) -> Any:
    """Import an extra's module, or else say what `purpose` needs and how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("dask", "distributed")
        raise FailedPreconditionError(
            f"{purpose} needs {package}, which failed to import ({error}). {install_hint(package)}"
        ) from error


def loaded(module: str, name: str) -> Any:
    """Return a class of a module that is imported already, or else None."""
    return getattr(sys.modules.get(module), name, None)


class _LazyNumPy:
    """Imports NumPy when one of its names is first used. Listing a checkpoint needs none of them.

    Unlike importlib's LazyLoader, this is thread-safe and leaves `sys.modules` alone.
    """

    def __getattr__(self, name: str) -> object:
        value = vars(self)[name] = getattr(importlib.import_module("numpy"), name)
        return value


if TYPE_CHECKING:
    import numpy as np
else:
    np = _LazyNumPy()
