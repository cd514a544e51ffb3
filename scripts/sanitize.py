"""Runs the CUDA kernels' tests under compute-sanitizer: python -m scripts.sanitize TOOL...

A sanitizer that never attached reports no errors too. So after the tests, the same process launches
a *canary*, which is a kernel with a fault, and the tool passes only if it reports that and no more.
Verdicts go to the standard output, and all else to the standard error.
"""

import argparse
import concurrent.futures
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

TOOLS = ("memcheck", "racecheck", "synccheck")
TESTS = ("tests/backends/test_card.py", "--implementation=cuda", "-m", "slow", "-q")
CLEAN = "found nothing"

_TESTS_AND_CANARY = """
import ctypes, os, sys, pytest
tool, library, *arguments = sys.argv[1:]
print(f"pytest exited with {int(pytest.main(arguments))}", flush=True)
ctypes.CDLL(library).launch_canary(tool.encode())
os._exit(0)  # The fault has ended the CUDA context that JAX would close.
"""


def verdict(output: str) -> str:
    if found := re.search(r"(?m)^=+ +(.*\bdeepnorm::cuda::.*)", output):
        return f"FOUND ERRORS, the first of them `{found[1]}`"
    if "pytest exited with 0" not in output:
        return "FAILED, because the tests did"
    if not re.search(r"(?m)^=====.*\bdeepnorm::canary::", output):
        return "SAW NO KERNEL: it did not report the canary"
    return CLEAN


def run(tool: str, library: Path, rehearse: bool) -> str:
    sanitizer = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=deepnorm"]
    sanitizer += ["--launch-timeout", "0", "--report-api-errors", "no"]
    program = [sys.executable, "-c", _TESTS_AND_CANARY, tool, str(library), *TESTS]
    done = subprocess.run(
        program if rehearse else [*sanitizer, *program, "--hardware=cuda"],
        # XLA's own allocator would hide an overrun inside one of its large blocks.
        env=os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(done.stdout, file=sys.stderr, flush=True)
    print(f"- {tool}: {verdict(done.stdout)}", flush=True)
    return verdict(done.stdout)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="+", choices=TOOLS)
    parser.add_argument("--architecture", required=True, help="the card's, such as 90")
    parser.add_argument("--rehearse", action="store_true", help="with no card and no sanitizer")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        library = Path(directory, "canary.so")
        flags = ["-std=c++17", f"-arch=sm_{options.architecture}", "-shared", "-Xcompiler=-fPIC"]
        source = "tests/support/native/canary.cu"
        subprocess.run(["nvcc", *flags, source, "-o", library], stdout=sys.stderr, check=True)
        verdicts = pool.map(lambda tool: run(tool, library, options.rehearse), options.tools)
        expected = verdict("pytest exited with 0") if options.rehearse else CLEAN
        return any(each != expected for each in verdicts)


if __name__ == "__main__":
    sys.exit(main())
