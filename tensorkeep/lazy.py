"""NumPy, imported when one of its names is first used. Listing a checkpoint needs none of them."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["np"]


class _LazyNumPy:
    """Unlike importlib's LazyLoader, this is thread-safe and leaves `sys.modules` alone."""

    def __getattr__(self, name: str) -> object:
        value = vars(self)[name] = getattr(importlib.import_module("numpy"), name)
        return value


if TYPE_CHECKING:
    import numpy as np
else:
    np = _LazyNumPy()
