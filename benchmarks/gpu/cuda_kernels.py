"""Checks the CUDA kernels' machine code, with no card: make cuda-kernels

The tables are read from `ptxas -v` and the SASS. It exits with the rules that are broken, if any.
"""

import argparse
import concurrent.futures
import itertools
import re
import sys
from collections.abc import Iterator, Sequence

from benchmarks import printing
from benchmarks.gpu import sass

ARCHITECTURES = ("sm_75", "sm_80", "sm_90", "sm_100")
PARTS = ("forward", "backward")
PACKS = 4  # Of eight elements, in each thread: kMaxPacks in geometry.h.
# One that passes the L1 cache by, or a copy to shared memory.
ACTIVATION_LOAD = r"(LDG\.E.*\.STRONG\.GPU|LDGSTS)"
WIDE_ACTIVATION_LOAD = r"(LDG\.E\.128\.STRONG\.GPU|LDGSTS.*\.128)"


def kernel_faults(kernel: sass.Kernel) -> Iterator[str]:
    if kernel.local_bytes or kernel.count_of("LDL|STL"):
        yield "uses local memory"
    if kernel.count_of(r"ATOM|RED\b|REDG"):
        yield "uses atomics, so its sums are not deterministic"
    if kernel.count_of("DADD|DMUL|DFMA"):
        yield "uses float64, which most cards are slow at"
    if kernel.barriers > 1:
        yield f"reserves {kernel.barriers} barriers, so fewer blocks fit on a multiprocessor"
    if len(kernel.dtypes) == 3:
        x, gx, y = (PACKS * (2 if dtype == "float32" else 1) for dtype in kernel.dtypes)
        # The backward has n's source, gx and dy; and for some options, dh, and x and gx again.
        sources = x if x == y else x + y
        backward = sources + 2 * x + 2 * gx + y, x + gx
        loads, stores = (x + gx, x + y) if kernel.name == "ForwardRows" else backward
        loads *= 2 if kernel.count_of("LDGSTS") else 1  # Before the loop, and in it.
        if not kernel.count_of(ACTIVATION_LOAD) == kernel.count_of(WIDE_ACTIVATION_LOAD) == loads:
            yield f"does not load its activations in {loads} accesses of 16 bytes"
        if kernel.count_of(r"STG.*\.128") != stores:
            yield f"does not store its activations in {stores} accesses of 16 bytes"
        if not kernel.count_of("SHFL"):
            yield "does not sum by shuffles"


def faults(kernels: Sequence[sass.Kernel]) -> Iterator[str]:
    if sum(len(kernel.dtypes) == 3 for kernel in kernels) != 27:
        yield "there is not a forward and two backwards for each of nine mixes of dtypes"
    for kernel in kernels:
        yield from (f"{kernel.name} {kernel.dtypes} {fault}" for fault in kernel_faults(kernel))


def kernel_table(kernels: Sequence[sass.Kernel]) -> str:
    header = ["Kernel", "x, gx, y", "Registers", "Spilled bytes", "Barriers", "Instructions"]
    rows = [
        [
            f"`{kernel.name}`",
            ", ".join(kernel.dtypes if len(set(kernel.dtypes)) > 1 else kernel.dtypes[:1]),
            *(kernel.registers, kernel.local_bytes, kernel.barriers, len(kernel.opcodes)),
        ]
        for kernel in kernels
    ]
    return printing.table(header, rows)


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", default=ARCHITECTURES)
    architectures = parser.parse_args().architectures
    with concurrent.futures.ThreadPoolExecutor() as pool:
        wanted = itertools.product(PARTS, architectures)
        compiled = {each: pool.submit(sass.kernels, *each) for each in wanted}

    print("nvcc", re.findall(r", V(\S+)", sass.run("nvcc", "--version"))[0])
    broken = []
    for architecture in architectures:
        kernels = [each for part in PARTS for each in compiled[part, architecture].result()]
        print(f"\n## {architecture}\n\n{kernel_table(kernels)}")
        broken += [f"{architecture}: {fault}" for fault in faults(kernels)]
    return "\n".join(broken) or None


if __name__ == "__main__":
    sys.exit(main())
