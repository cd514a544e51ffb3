"""A 2 x 2 mesh of devices, and what a program on it communicates."""

import re

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import harness

BOTH_AXES = ("a", "b")


def make_mesh(*types):
    return jax.make_mesh((2, 2), BOTH_AXES, types, devices=jax.devices()[:4])


def put(mesh, arrays, specs):
    return [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]


def by_rows(spec):
    return (spec, spec, P(), P(), spec)


def collectives(compiled):
    """Each collective's kind, and the type of what it moves."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return re.findall(rf"= (.+?) ({kinds})(?:-start)?\(", compiled.as_text())


def assert_only_parameter_sums(compiled, width):
    found = collectives(compiled)
    assert {kind for _, kind in found} == {"all-reduce"}
    shapes = [shape for types, _ in found for shape in re.findall(r"\[([\d,]*)\]", types)]
    assert {np.prod(list(map(int, shape.split(",")))) for shape in shapes} == {width}


def unsharded(case):
    return harness.jit(harness.with_vjp(harness.plain))(*case)
