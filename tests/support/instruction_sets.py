"""A pytest plugin for tests of each build of the CPU kernels. A run ends by saying which passed."""

import pytest

from tests.support.processor import NEEDS, runnable


@pytest.fixture(params=NEEDS)
def instruction_set(request):
    if request.param not in runnable():
        pytest.skip("this processor lacks that instruction set")
    request.node.user_properties.append(("instruction set", request.param))
    return request.param


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    passed = {dict(report.user_properties).get("instruction set") for report in reports}
    if ran := [name for name in NEEDS if name in passed]:
        others = ", ".join(name for name in NEEDS if name not in ran) or "none"
        terminalreporter.line(f"Instruction sets that passed: {', '.join(ran)}. Others: {others}.")
