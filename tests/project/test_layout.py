"""The rules of docs/architecture.md that a reader cannot check at a glance."""

import re

import pytest

from tests.support.builds import ROOT

PACKAGE = ROOT / "jax_deepnorm"
LAYERS = ["_compat", "_rules", "_ffi", "_backends"]  # Each may import those before it.


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_run_one_way(layer):
    source = "".join(path.read_text("utf-8") for path in (PACKAGE / layer).glob("*.py"))
    imported = set(re.findall(r"(?:from|import) jax_deepnorm(?:\.| import )(\w+)", source))
    assert imported and imported <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_only_handlers_and_modules_know_of_xla_or_python():
    pattern = re.compile(r'#include [<"](xla/|pybind11/|common/(buffers|handlers|capsules))')
    files = [path for path in (ROOT / "xla_ffi").rglob("*.*") if pattern.search(path.read_text())]
    assert {path.stem for path in files} == {"buffers", "capsules", "handlers", "module"}
