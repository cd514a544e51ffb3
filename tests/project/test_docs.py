"""Runs the code in the README, the docs and the notebooks."""

import re

import pytest

from tests.support import harness
from tests.support.builds import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_in(page):
    return "".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


@pytest.mark.parametrize("page", list(filter(code_in, PAGES)), ids=lambda page: page.name)
def test_python_blocks_run(page, cann, request):
    if "import nnx" in code_in(page):
        request.getfixturevalue("nnx")
    exec(compile(code_in(page), str(page), "exec"), {"__name__": "docs"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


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
