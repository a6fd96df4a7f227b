"""Run the examples of the manual's pages.

A `python` block needs no framework, a `py` block needs one, and a `py sketch` block is never run.
"""

import re
import shlex
import shutil

from tests.support import ROOT, run_python

PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
RUN_COMMAND = """
def _command(*words):
    from tensorkeep.tools.cli import app
    try:
        app(words)
    except SystemExit as stop:
        assert not stop.code, words
"""


def blocks(page):
    return re.findall(r"(?ms)^```(\w[^\n]*)\n(.*?)^```", (ROOT / page).read_text("utf-8"))


def run_examples(page, folder, languages):
    """Run a page's tensorkeep commands and Python blocks in order, writing its TOML files first."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    script = [RUN_COMMAND]
    for language, block in blocks(page):
        if language in languages:
            script.append(block)
        elif language == "toml":
            (folder / block.split()[1]).write_text(block, "utf-8")
        elif language == "sh":
            lines = (line for line in block.splitlines() if line.startswith("tensorkeep "))
            script += [f"_command(*{shlex.split(line, comments=True)[1:]})" for line in lines]
    (folder / "page.py").write_text("\n".join(script), "utf-8")
    result = run_python("page.py", cwd=folder)
    assert result.returncode == 0, result.stderr
