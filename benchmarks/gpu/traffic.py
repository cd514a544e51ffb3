"""What the compiler says of whole models on an H100, beside Flax: make bench-gpu-bytes

A cell is the arrays moved and the temporary arrays, for each layer. An x marks a ratio to Flax's.
These are counts of bytes, and not times.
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


def cells(case: models.Case, norms: list[str]) -> list[str]:
    (flax_moved, flax_kept), *others = (count(case, norm) for norm in norms)
    ours = (f"{moved / flax_moved:.2f}x / {kept:.2f}" for moved, kept in others)
    return [f"{flax_moved:.1f} / {flax_kept:.2f}", *ours]


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    models.report(models.parser(__doc__).parse_args(), cells)
