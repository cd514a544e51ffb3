"""Data-parallel training on two processes: python -m examples.two_hosts

Both run on this machine and talk over loopback. On a cluster, run `train` once on each host.
"""

import concurrent.futures
import multiprocessing
import socket
import sys
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from examples import transformer

STEPS, BATCH, LENGTH = 3, 8, 16


def train(coordinator: str, processes: int, process: int) -> tuple[list[Any], str]:
    """Returns each step's gradients, and the compiled program."""
    jax.config.update("jax_platforms", "cpu")
    if processes > 1:  # Importing jax_deepnorm starts no platform, so this may come after it.
        jax.distributed.initialize(
            coordinator,
            processes,
            process,
            coordinator_bind_address=coordinator,
            cluster_detection_method="deactivate",
        )
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    everywhere, by_example = (NamedSharding(mesh, PartitionSpec(*s)) for s in ((), ("data",)))

    model, text = transformer.Decoder(depth=4, dropout=0.1), transformer.python_manual()
    params = jax.device_put(jax.device_get(transformer.initial_params(model, LENGTH)), everywhere)
    gradient = jax.jit(jax.grad(transformer.loss, 1), static_argnums=0, out_shardings=everywhere)
    rng, history = np.random.default_rng(0), []
    for step in range(STEPS):
        share = np.split(transformer.sample(text, rng, BATCH, LENGTH), processes)[process]
        batch = jax.make_array_from_process_local_data(by_example, share)
        key = jax.random.key(step)  # The same on every host: each makes its own rows' masks.
        gradients = gradient(model, params, batch, key)
        params = optax.apply_updates(params, jax.tree.map(lambda g: -0.1 * g, gradients))
        history.append(jax.device_get(gradients))
    program = gradient.lower(model, params, batch, key).compile().as_text()
    jax.distributed.shutdown()
    return history, program


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        coordinator = f"127.0.0.1:{unused.getsockname()[1]}"
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(3, context, max_tasks_per_child=1) as pool:
        (alone, _), *pair = pool.map(train, [coordinator] * 3, [1, 2, 2], [0, 0, 1])

    for process, (history, program) in enumerate(pair):
        difference = jax.tree.map(np.subtract, history, alone)
        error = float(optax.tree.norm(difference) / optax.tree.norm(alone))
        found = [op for op in ("jax_deepnorm_cpu_bwd", "all-reduce", "all-gather") if op in program]
        print(f"process {process}: gradients within {error:.0e} of one process's; ran {found}")
        if not error < 1e-5:
            sys.exit("error: the gradients differ")


if __name__ == "__main__":
    main()
