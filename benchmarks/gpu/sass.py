"""Compiles the CUDA kernels for one architecture, and reads their machine code."""

import dataclasses
import importlib.resources
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "xla_ffi"
DTYPES = {"float": "float32", "__nv_bfloat16": "bfloat16", "__half": "float16"}
ALIGNMENTS = {"true": "any", "false": "any, unaligned"}


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    dtypes: tuple[str, ...]
    registers: int
    barriers: int  # That ptxas reserves.
    local_bytes: int  # Of spills and stack.
    opcodes: tuple[str, ...]

    def count_of(self, pattern: str) -> int:
        return sum(bool(re.match(pattern, opcode)) for opcode in self.opcodes)


def run(*command: object) -> str:
    """All that it prints."""
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return sys.exit(done.stdout) if done.returncode else done.stdout


def kernels(part: str, architecture: str) -> list[Kernel]:
    """`part` is "forward" or "backward"."""
    virtual = "compute_75" if architecture == "sm_75" else "compute_80"  # As the build has it.
    flags = ["-std=c++17", f"-I{SOURCES}", f"-arch={virtual}", f"-code={architecture}"]
    with tempfile.TemporaryDirectory() as directory:
        cubin, source = Path(directory, "kernels.cubin"), SOURCES / "cuda" / f"{part}.cu"
        log = run("nvcc", *flags, "-Xptxas=-v", "-cubin", source, "-o", cubin)
        sass = run(importlib.resources.files("nvidia.cu13") / "bin/nvdisasm", "-c", cubin)
    bodies = {text.partition(":")[0]: text for text in sass.split("\n.text.")[1:]}
    pattern = r"(?s)entry function '(\w+)'.*?(\d+) bytes stack.*?(\d+) bytes spill"
    pattern += r".*?Used (\d+) registers, used (\d+) barriers"
    found, names = [], DTYPES | ALIGNMENTS
    for symbol, *figures in re.findall(pattern, log):
        name, arguments = re.findall(r"namespace\)::(\w+)(<.*>)?\(", run("c++filt", symbol))[0]
        dtypes = tuple(names[word] for word in re.findall(r"\w+", arguments) if word in names)
        stack, spills, registers, barriers = map(int, figures)
        opcodes = tuple(re.findall(r"/\*[0-9a-f]{4,}\*/ +(?:@\S+ )?([A-Z][\w.]*)", bodies[symbol]))
        found.append(Kernel(name, dtypes, registers, barriers, stack + spills, opcodes))
    return sorted(found, key=lambda kernel: (kernel.name, kernel.dtypes))
