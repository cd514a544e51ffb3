"""Runs the code in the README, the docs, the docstrings and the notebooks."""

import importlib
import inspect
import pydoc
import re
import textwrap

import pytest

import jax_deepnorm
from tests.support import harness
from tests.support.builds import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCKS = {
    f"{path.relative_to(ROOT)} {number}": textwrap.dedent(code)
    for path in [*PAGES, *sorted(ROOT.glob("jax_deepnorm/**/*.py"))]
    for number, code in enumerate(
        re.findall(r"(?ms)^ *```python\n(.*?)^ *```", path.read_text("utf-8"))
    )
}


@pytest.mark.quick_compile
@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.slow
def test_each_python_block_runs_alone(name, cann, request):
    if "import nnx" in BLOCKS[name]:
        request.getfixturevalue("nnx")
    exec(compile(BLOCKS[name], name, "exec"), {"__name__": "__main__"})


def anchors(page):
    text = page.read_text("utf-8")
    headings, from_docstrings = (re.findall(rf"(?m)^{mark} (.*)", text) for mark in ("#+", ":::"))
    slugs = (re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {*slugs, *from_docstrings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


@pytest.mark.parametrize("module", ["", ".deepnet", ".linen", ".nnx", ".equinox", ".keras"])
def test_the_reference_has_every_public_name_with_a_readable_signature(module, request):
    if module == ".nnx":
        request.getfixturevalue("nnx")
    module = importlib.import_module(f"jax_deepnorm{module}")
    reference = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/api*.md"))
    for name in module.__all__:
        public = getattr(module, name)
        assert f"\n::: {module.__name__}.{name}\n" in reference and public.__doc__
        if inspect.isfunction(public) or name == "DeepNorm":
            assert "numpy.ndarray" not in str(inspect.signature(public)), name


def test_help_describes_each_argument_of_deep_norm():
    text = pydoc.render_doc(jax_deepnorm.deep_norm, renderer=pydoc.plaintext)
    described = re.findall(r"(?m)^ {8}([a-z_]+): ", text)
    assert described == list(inspect.signature(jax_deepnorm.deep_norm).parameters)


def test_the_linen_layers_docstring_names_each_field():
    """The site has no signature for it, since Flax writes its `__init__`."""
    from jax_deepnorm.linen import DeepNorm

    fields = inspect.signature(DeepNorm).parameters.keys() - {"parent", "name"}
    assert fields <= set(re.findall(r"\w+(?=[`:])", DeepNorm.__doc__))


@pytest.mark.release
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
