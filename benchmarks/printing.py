"""What every benchmark prints."""

import os
import pathlib
import platform
import re
from collections.abc import Sequence

ALLOCATORS = "default allocator", "memory kept"


def row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join(map(row, [header, ["---"] * len(header), *rows]))


def allocator() -> str:
    return ALLOCATORS["MALLOC_TRIM_THRESHOLD_" in os.environ]


def processor() -> str:
    name = platform.processor()
    if platform.system() == "Linux":
        name = "".join(
            re.findall(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())[:1]
        )
    return f"{name or platform.machine()}, {os.cpu_count()} cores, {allocator()}"
