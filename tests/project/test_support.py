"""The suite's own checks can fail."""

import re

import pytest

from tests.support import harness, oracle


def test_one_wrong_element_in_a_large_array_is_caught():
    reference = oracle.inputs((2048, 1024)).x.astype(float)
    result = reference.astype(oracle.BF16)
    oracle.assert_within({"y": result}, {"y": reference}, names=["y"])
    result[7, 7] += 0.25
    assert oracle.error(result, reference) < oracle.BOUNDS[oracle.BF16]
    with pytest.raises(AssertionError, match="worst"):
        oracle.assert_within({"y": result}, {"y": reference}, names=["y"])


@pytest.mark.slow
def test_ci_fails_a_backend_that_cannot_be_built(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "from tests.support import builds\ndef test_it(): builds.require('no-such-compiler')"
    )
    command = ("-m", "pytest", "-p", "tests.support.skips", tmp_path)
    assert "1 skipped" in harness.python(*command, CI="")
    assert "no-such-compiler is not installed" in harness.python(*command, returncode=1, CI="true")


@pytest.mark.slow
def test_which_backends_a_test_meets_and_in_which_tier(tmp_path):
    tests = {
        "numerics": "def test_numbers(implementation): pass",
        "transforms": "@pytest.mark.on('cpu', 'cuda')\ndef test_transform(implementation): pass",
        "backends": "@pytest.mark.on('cuda')\ndef test_backend(implementation): pass",
    }
    for folder, test in tests.items():
        (tmp_path / folder).mkdir()
        fixture = "import pytest\n@pytest.fixture\ndef implementation(): pass"
        (tmp_path / folder / f"test_{folder}.py").write_text(f"{fixture}\n{test}")

    def collected(markers):
        options = "-p", "tests.support.implementations", "--collect-only", "-q", "-m", markers
        return set(re.findall(r"::test_(\S+)", harness.python("-m", "pytest", *options, tmp_path)))

    quick = {"numbers[xla]", "numbers[cpu]", "transform[cpu]", "backend[cuda]"}
    slow = {"numbers[gpu_jnp]", "numbers[cuda]", "numbers[ascend]", "transform[cuda]"}
    assert (collected("not slow"), collected("slow")) == (quick, slow)
