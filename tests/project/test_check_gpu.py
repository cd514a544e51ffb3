"""scripts/check_gpu.sh, as far as it can be tried without a card."""

import os
import re
import subprocess
import sys

import pytest

from scripts import sanitize
from tests.support.builds import ROOT, require


def check_gpu(tmp_path, *arguments):
    """On a machine with no Keras. It skips the build, since `make test-h100` has one like it."""
    (tmp_path / "keras.py").write_text("raise ImportError('no Keras here')")
    settings = {"OUT": tmp_path, "PYTHONPATH": tmp_path, "PYTHON": sys.executable, "BUILD": "false"}
    settings |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": 1}
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    command = [ROOT / "scripts/check_gpu.sh", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.release
def test_a_rehearsal_answers_the_four_questions_in_order(tmp_path):
    require("nvcc")
    done = check_gpu(tmp_path, "--rehearse")
    assert done.returncode == 0, done.stdout + (tmp_path / "log.txt").read_text()[-4000:]
    _, right, sanitizer, bandwidth, training = (tmp_path / "report.md").read_text().split("\n## ")
    assert right.startswith("Are both backends right?") and re.search(r"\n\d\d+ passed", right)
    assert sanitizer.count("check: SAW NO KERNEL") == 3  # There is no sanitizer to see one.
    assert '| "cuda" | "xla" | Flax | jnp |' in bandwidth and bandwidth.count("% / ") == 16
    assert training.count("| Flax | jnp | default | cuda |") == training.count("x |\n") == 2


def test_an_unknown_step_is_refused_before_any_work(tmp_path):
    done = check_gpu(tmp_path, "--rehearse", "answers", "bench")
    assert done.returncode == 2 and "there is no step 'bench'" in done.stderr
    assert not (tmp_path / "report.md").exists()


PASSED, FAILED = "pytest exited with 0\n", "pytest exited with 1\n"
CANARY = "=========     at deepnorm::canary::WritesPastTheEnd(int *)+0x70\n"
OURS = "=========     at void deepnorm::cuda::<unnamed>::ForwardRows<T1>(Plan)+0x1f0\n"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (PASSED + CANARY, "found nothing"),
        (PASSED + "========= ERROR SUMMARY: 0 errors\n", "SAW NO KERNEL"),
        (OURS + PASSED + CANARY, "FOUND ERRORS, the first of them `at void deepnorm::cuda::"),
        (OURS + FAILED, "FOUND ERRORS"),
        (FAILED + CANARY, "FAILED"),
        ("", "FAILED"),
    ],
)
def test_a_sanitizer_passes_only_if_it_reports_the_canary_alone(output, expected):
    assert sanitize.verdict(output).startswith(expected)
