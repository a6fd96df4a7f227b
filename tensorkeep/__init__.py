"""Open, convert, store and restore checkpoints with no ML framework installed.

`__init__.pyi` lists the public names, and each loads its module on first use. `tensorkeep.formats`
and `tensorkeep.graph_mapping` list theirs in `__all__`.
"""

import lazy_loader as _lazy_loader

from tensorkeep import moved as _moved

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
_moved.install()
