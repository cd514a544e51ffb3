"""What is particular to the CUDA backend, as far as it can be seen without a GPU."""

import re

import jax
import pytest

from tests.support import harness, oracle, stand_ins
from tests.support.harness import SAVES, with_gradients


def lowered(shape, save="inputs", transform=lambda f: f):
    function = transform(with_gradients(harness.ours("cuda", save=save)))
    traced = jax.jit(function).trace(*jax.eval_shape(lambda: oracle.inputs(shape)))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@SAVES
def test_lowering(save):
    kernels = {f"cuda_{kernel}" for kernel in harness.kernels_for("cuda", save)}
    assert harness.targets(lowered((4, 8), save)) == kernels


@pytest.mark.parametrize("rows", [16, 17, 4096, 10**6])
def test_xla_owns_a_workspace_that_is_small_beside_the_activations(rows):
    slabs = int(re.search(r"cuda_bwd.*tensor<1x(\d+)x2x8xf32>\)", lowered((rows, 8)))[1])
    assert (rows > 16) <= slabs <= min(rows / 8, 4096)


def test_every_launch_is_checked(monkeypatch):
    stand_ins.pose_on_cpu("cuda", monkeypatch)
    case = oracle.inputs((20, 9000))
    function = harness.compile_with("cuda", harness.both_primitives("cuda"), *case)
    for launch in range(4):  # The forward, and the wide backward's three.
        stand_ins.platforms().fake_cuda_fail_launch(launch)
        with pytest.raises(Exception, match="cudaLaunchKernelEx failed: invalid configuration"):
            jax.block_until_ready(function(*case))
    oracle.assert_within(function(*case), oracle.solve(case, harness.ALPHA))
