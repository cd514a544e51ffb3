"""Runs the code in the README, the docs and the notebooks."""

import re

import pytest

from tests.support import harness
from tests.support.builds import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


BLOCKS = {
    f"{page.name} {number}": code
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8"))
    )
}


@pytest.mark.quick_compile
@pytest.mark.parametrize("name", BLOCKS)
def test_each_python_block_runs_alone(name, cann, request):
    if "import nnx" in BLOCKS[name]:
        request.getfixturevalue("nnx")
    exec(compile(BLOCKS[name], name, "exec"), {"__name__": "__main__"})


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tour", "deepnet"])
def test_notebooks_run_at_reduced_size(name):
    script = """
        import sys, nbclient, nbformat
        notebook = nbformat.read(sys.argv[1], as_version=4)
        plots = lambda: sum("image/png" in output.get("data", {})
                            for cell in notebook.cells for output in cell.get("outputs", []))
        stored = plots()
        nbclient.execute(notebook, cwd="notebooks")
        assert plots() == stored > 0
    """
    quick = {"REDUCED_SIZE": 1, "JAX_NUM_CPU_DEVICES": 1, "JAX_DISABLE_MOST_OPTIMIZATIONS": 1}
    harness.python(script, f"notebooks/{name}.ipynb", **quick)
