"""Let pickles from earlier releases load, although they name modules that have since moved."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

#: The earlier and the present module of classes that users may have pickled.
_MOVED = {
    "formats.state": "formats.discovery.state_file",
    "runtime.session_config": "runtime.config.session_config",
    "runtime.settings": "runtime.config.settings",
    "saver.analysis.averaging": "saver.analysis.average",
    "saver.analysis.comparison": "saver.analysis.diff",
    "saver.analysis.gaps": "saver.analysis.diff_stats",
    "saver.analysis.inspection": "saver.analysis.inspect",
    "saver.analysis.verification": "saver.analysis.verify",
    "saver.classic": "saver.tf_compat",
    "saver.classic.object_based": "saver.tf_compat.checkpoint",
    "saver.classic.objects": "saver.tf_compat.module",
    "saver.conversion": "saver.convert",
    "saver.live": "saver.state",
    "saver.live.restoring": "saver.restore",
}


class _Finder:
    """Imports an earlier module as a copy of the present one's names."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        is_moved = package == "tensorkeep" and rest in _MOVED
        return ModuleSpec(name, self, is_package=True) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        present = importlib.import_module(f"tensorkeep.{_MOVED[module.__name__.partition('.')[2]]}")
        vars(module).update({k: v for k, v in vars(present).items() if not k.startswith("__")})


def install() -> None:
    sys.meta_path.append(_Finder())
