"""Compiles for an H100 through XLA's CUDA plugin, which needs no card, and reads the result."""

import functools
import math
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# The 80 GB SXM card, in the fields of XLA's GpuDeviceInfoProto.
_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320 * 10**6,
    "cuda_compute_capability": "{major: 9, feature_extension: ACCELERATED_FEATURES}",
}

_OPTIONS = {"xla_gpu_autotune_level": 0}  # Autotuning times candidates on a card.

Function = Callable[..., object]


@functools.cache
def mesh(cards: int) -> Mesh:
    """Its one axis is called "cards"."""
    fields = ", ".join(f"{name}: {value}" for name, value in _CARD.items())
    target = f'platform_name: "CUDA", device_description_str: "H100", gpu_device_info {{{fields}}}'
    found = topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{cards}"
    )
    return Mesh(np.array(found.devices), ("cards",))


def _lower(function: Function, arguments: tuple[object, ...], cards: int) -> jax.stages.Lowered:
    everywhere = NamedSharding(mesh(cards), PartitionSpec())
    placed = jax.tree.map(lambda a: a.update(sharding=a.sharding or everywhere), arguments)
    return jax.jit(function).lower(*placed)


def compile_for(function: Function, *arguments: object, cards: int = 1) -> jax.stages.Compiled:
    """An argument that has no sharding of its own is on every card."""
    return _lower(function, arguments, cards).compile(_OPTIONS)


class Instruction(NamedTuple):
    name: str
    size: int  # Of its results, in bytes.
    opcode: str
    operands: frozenset[str]


_INSTRUCTION = re.compile(r"(?m)^ *(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)")
_ARRAY = re.compile(r"(pred|[a-z]+\d+)\w*\[([\d,]*)\]")
_MOVE_NOTHING = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")


def _instructions(compiled: jax.stages.Compiled) -> Iterator[Instruction]:
    entry = str(compiled.as_text()).partition("\nENTRY")[2]
    for name, results, opcode, operands in _INSTRUCTION.findall(entry):
        bits = sum(
            int(re.sub(r"\D", "", dtype) or 8) * math.prod(int(d) for d in shape.split(",") if d)
            for dtype, shape in _ARRAY.findall(results)
        )
        names = frozenset(re.findall(r"%([^\s,]+)", operands))
        yield Instruction(name, bits // 8, opcode, names)


def traffic(compiled: jax.stages.Compiled) -> dict[Instruction, int]:
    """Each kernel's bytes, if it reads each operand once and writes each result once."""
    instructions = {i.name: i for i in _instructions(compiled)}
    if not instructions:
        raise ValueError("this version of JAX does not show the compiled program")
    if nested := [
        n for n, i in instructions.items() if i.opcode in ("while", "conditional", "call")
    ]:
        raise ValueError(f"cannot count the kernels inside {nested}; unroll the program")
    return {
        kernel: kernel.size + sum(instructions[name].size for name in kernel.operands)
        for kernel in instructions.values()
        if kernel.opcode not in _MOVE_NOTHING
    }


_LAUNCH_LINE = re.compile(r"profile_annotation=(\S+), .*blocks: {(.*?)}, threads/block: {(.*?)}")


class Launch(NamedTuple):
    blocks: int
    threads: int  # In each block.


def launches(function: Function, *arguments: object) -> dict[str, Launch]:
    """The size of each kernel on one card, by its name. Only the compiler's dump tells it."""
    with tempfile.TemporaryDirectory() as dump:
        _lower(function, arguments, 1).compile(_OPTIONS | {"xla_dump_to": dump})
        (sequence,) = Path(dump).glob("*.thunk_sequence.txt")
        found = _LAUNCH_LINE.findall(sequence.read_text("utf-8"))
    return {
        name: Launch(*(math.prod(map(int, axes.split(","))) for axes in launch))
        for name, *launch in found
    }


def registers(function: Function, *arguments: object) -> list[int]:
    """For each kernel on one card, the registers that ptxas gives a thread."""
    with tempfile.TemporaryDirectory() as dump:
        options = {"xla_dump_to": dump, "xla_dump_emitter_re": "llvm|ptx"}
        _lower(function, arguments, 1).compile(_OPTIONS | options)
        command = ["ptxas", "--verbose", "--gpu-name=sm_90a", *map(str, Path(dump).glob("*.ptx"))]
        log = subprocess.run(command, cwd=dump, capture_output=True, text=True, check=True).stderr
    return [int(count) for count in re.findall(r"Used (\d+) registers", log)]
