"""Runs each contender's forward and backward once, for a profiler: python -m benchmarks.gpu.once"""

import jax

from benchmarks import contenders
from tests.support import harness, oracle

if __name__ == "__main__":
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    for dtype in (oracle.F32, oracle.BF16):
        case = jax.device_put(oracle.inputs((16384, 1024), dtype))
        for name, norm in contenders.bare(device).items():
            print(name, dtype, flush=True)
            jax.block_until_ready(jax.jit(harness.with_vjp(norm))(*case))
