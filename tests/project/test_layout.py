"""The rules of docs/internals/architecture.md that import-linter cannot check."""

import re

from tests.support.builds import ROOT


def test_only_handlers_and_modules_know_of_xla_or_python():
    pattern = re.compile(r'#include [<"](xla/|pybind11/|common/(buffers|handlers|capsules|first))')
    files = [path for path in (ROOT / "xla_ffi").rglob("*.*") if pattern.search(path.read_text())]
    assert {path.stem for path in files} == {
        "buffers",
        "capsules",
        "first_targets",
        "handlers",
        "module",
    }


def test_one_file_asks_which_jax_this_is():
    pattern = re.compile(r"jax\.__version|(has|get)attr\(jax(?!\.config)|#.*\bjax \d")
    files = (ROOT / "jax_deepnorm").rglob("*.py")
    assert [path.name for path in files if pattern.search(path.read_text())] == ["_compat.py"]
