"""A pytest plugin for tests of each build of the CPU kernels. A run ends by saying which passed."""

import pathlib

import pytest

# Each build, and the flag in /proc/cpuinfo that it needs.
NEEDS = {"avx512_bf16": "avx512_bf16", "avx512": "avx512bw", "avx2": "avx2", "baseline": None}


def runnable():
    """Those that this processor can run, with the one that the package should choose first."""
    cpuinfo = pathlib.Path("/proc/cpuinfo")
    flags = {None, *(cpuinfo.read_text().split() if cpuinfo.exists() else [])}
    found = [name for name, flag in NEEDS.items() if flag in flags]
    slows_down = not flags & {"avx512_bf16", "avx512_vbmi2"}
    return sorted(found, key=lambda name: slows_down and name == "avx512")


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
