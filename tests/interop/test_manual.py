"""The manual's examples that need a framework."""

import pytest

from tests.manual import PAGES, blocks, run_examples


@pytest.mark.parametrize("page", [page for page in PAGES if "py" in dict(blocks(page))])
def test_the_examples_of_a_page_run_with_the_frameworks(page, tmp_path):
    run_examples(page, tmp_path, ["python", "py"])
