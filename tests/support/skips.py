"""A pytest plugin that fails, in CI, any skip but those listed here.

CI installs every tool, so a missing one, or a backend that did not build, must not pass unseen.
"""

import os

import pytest

EXPECTED = (
    "set TORCH_NPU_WHEEL to opt in",
    "nnx lags behind this JAX",
    "Flax's hijax Variables need a newer JAX",
    "JAX_REMAT3 does not see the names in a JVP rule",
    "JAX cannot batch the sum of a shared parameter's gradient",
    "JAX's own gradients of reduced arrays are wrong",
    "this JAX lacks that parameter",
    "newer versions give the gradient",
    "needs an x86-64 build",
    "this processor lacks that instruction set",
    "needs a machine with no driver",
)


def _fail_if_unexpected(report):
    did_not_run = report.skipped and not hasattr(report, "wasxfail")
    if did_not_run and os.environ.get("CI") and not report.longrepr[2].endswith(EXPECTED):
        report.outcome, report.longrepr = "failed", f"CI does not allow this: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_unexpected((yield))
