"""Build the zoo's pairs with the real libraries: python benchmarks/zoo/build.py FOLDER MODULE...

Each MODULE is a file of pairs beside this one, without its ending. Pairs that FOLDER has are kept.
"""

import importlib
import shutil
import sys
from pathlib import Path

import pairs


def main(root, *modules):
    for module in modules:
        known = set(pairs.PAIRS)
        importlib.import_module(module)
        for name in [name for name in pairs.PAIRS if name not in known]:
            folder = Path(root, module, name)
            if not (folder / "case.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
                pairs.write(name, folder)
                print(name, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
