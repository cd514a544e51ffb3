"""What every benchmark prints."""

import os
import pathlib
import platform
import re
from collections.abc import Sequence

ALLOCATORS = "default allocator", "memory kept"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def allocator() -> str:
    return ALLOCATORS["MALLOC_TRIM_THRESHOLD_" in os.environ]


def processor() -> str:
    name = platform.processor()
    if platform.system() == "Linux":
        name = "".join(
            re.findall(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())[:1]
        )
    return f"{name or platform.machine()}, {os.cpu_count()} cores, {allocator()}"
