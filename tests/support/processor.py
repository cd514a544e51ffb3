"""Which builds of the CPU kernels this processor can run."""

import pathlib

# Each build, and the flag in /proc/cpuinfo that it needs.
NEEDS = {"avx512_bf16": "avx512_bf16", "avx512": "avx512bw", "avx2": "avx2", "baseline": None}


def runnable():
    """Those that this processor can run, with the one that the package should choose first."""
    cpuinfo = pathlib.Path("/proc/cpuinfo")
    flags = {None, *(cpuinfo.read_text().split() if cpuinfo.exists() else [])}
    found = [name for name, flag in NEEDS.items() if flag in flags]
    slows_down = not flags & {"avx512_bf16", "avx512_vbmi2"}
    return sorted(found, key=lambda name: slows_down and name == "avx512")
