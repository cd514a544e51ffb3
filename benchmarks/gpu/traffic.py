"""What the compiler says of whole models on an H100, beside Flax: make bench-gpu-bytes

A cell is the arrays moved, the temporary arrays, and XLA's estimate of the microseconds outside the
matrix products. All are for each layer, and an x marks a ratio to Flax's. XLA has no estimate for
our CUDA kernels.
"""

import jax
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks.gpu import h100, models

CARDS = 8  # For a case that splits an axis.


def program(case: models.Case, norm: str) -> tuple[h100.Function, list[object], int]:
    x, key = case.stream, jax.eval_shape(jax.random.key, 0)
    variables, cards = jax.eval_shape(case.model(norm).init, key, x), 1
    if case.split is not None:
        spec, cards = PartitionSpec(*[None] * case.split, "cards"), CARDS
        x = x.update(sharding=NamedSharding(h100.mesh(cards), spec))
    return case.step(norm), [variables, x, key], cards


def count(case: models.Case, norm: str) -> tuple[float, float]:
    """The arrays that one card moves and holds, in its share of the stream's size."""
    step, arguments, cards = program(case, norm)
    compiled = h100.compile_for(step, *arguments, cards=cards)
    unit = case.stream.size * case.stream.dtype.itemsize * case.layers / cards
    temporary = compiled.memory_analysis().temp_size_in_bytes
    return sum(h100.traffic(compiled).values()) / unit, temporary / unit


def microseconds(case: models.Case, norm: str) -> float:
    step, arguments, cards = program(case, norm)
    return sum(h100.estimate(step, *arguments, cards=cards).values()) / case.layers


def cells(case: models.Case, norms: list[str]) -> list[str]:
    (flax_moved, flax_kept), flax_time = count(case, norms[0]), microseconds(case, norms[0])
    row = [f"{flax_moved:.1f} / {flax_kept:.2f} / {flax_time:.0f}"]
    for norm in norms[1:]:
        moved, kept = count(case, norm)
        time = "" if "cuda" in norm else f" / {microseconds(case, norm) / flax_time:.2f}x"
        row.append(f"{moved / flax_moved:.2f}x / {kept:.2f}{time}")
    return row


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    models.report(models.parser(__doc__).parse_args(), cells)
