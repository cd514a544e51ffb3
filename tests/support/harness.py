"""Runs the product, and checks in the compiled program that the named backend is what ran."""

import functools
import os
import re
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_deepnorm import (
    deep_norm,
    deep_norm_fwd,
    deep_norm_grad,
    dropout_mask,
    layer_norm,
    rms_norm,
)
from jax_deepnorm._backends.xla.gpu import SCOPE
from jax_deepnorm._rules.meshes import splits_rows
from tests.support import forms, oracle
from tests.support.builds import ROOT
from tests.support.oracle import ALPHA, RATE

BOTH = ("fwd", "bwd")
SAVES = pytest.mark.parametrize("save", ["inputs", "output"])
MODES = pytest.mark.parametrize(
    "options", [{}, {"save": "output"}, {"forward_mode": True}], ids=str
)


def is_ascend(implementation):
    return implementation in ("ascend", "resident")


def is_jnp(implementation):
    return implementation in ("xla", "gpu_jnp", "gpu_grad")


def uses_gpu_formulas(implementation):
    return is_jnp(implementation) and (implementation != "xla" or jax.default_backend() == "gpu")


def bounds(implementation, by_grad=False):
    if is_ascend(implementation):
        return oracle.VENDOR_BOUNDS
    by_grad |= implementation == "gpu_grad"
    on_gpu = implementation == "cuda" or uses_gpu_formulas(implementation)
    return oracle.GPU_GRAD_BOUNDS if by_grad and on_gpu else oracle.BOUNDS


def targets(program_text):
    return set(
        re.findall(r'(?:custom_call_target="|custom_call @)jax_deepnorm_(\w+)', program_text)
    )


def _kernels(program_text):
    """Such as "cpu_fwd". A backward that reads y, and neither x nor h, is "cpu_bwd_from_output"."""
    found = set()
    for line in program_text.splitlines():
        for target in targets(line):
            from_output = '"dy y ' in line
            found.add(target.removesuffix("_block") + ("_from_output" if from_output else ""))
    return found


def kernels_for(implementation, /, save="inputs", **_):
    """CANN has no backward from y, so that one runs in jnp."""
    if save == "inputs":
        return BOTH
    return ("fwd",) if is_ascend(implementation) else ("fwd", "bwd_from_output")


def assert_kernels(implementation, program_text, expected=BOTH):
    names = () if is_jnp(implementation) else expected
    assert _kernels(program_text) == {f"{implementation}_{name}" for name in names}


def jit(function, **options):
    """`jax.jit` for a whole program.

    XLA's older CPU emitters compile twice as quickly, but their arithmetic differs at the edges of
    float32's range. So only a test that is marked `quick_compile` gets them.
    """
    if jax.config.values["jax_disable_most_optimizations"] and jax.__version_info__ < (0, 11):
        options["compiler_options"] = {"xla_cpu_use_fusion_emitters": False}
    return jax.jit(function, **options)


def compile_with(implementation, function, *args, kernels=BOTH, **jit_options):
    lowered = jit(function, **jit_options).lower(*args)
    compiled = lowered.compile()
    assert_kernels(implementation, compiled.as_text(), kernels)
    split = any(np.ndim(a) > 1 and splits_rows(jax.typeof(a), 1) for a in jax.tree.leaves(args))
    if is_jnp(implementation) and not split:  # Even a GPU may then take the portable formulas.
        assert (SCOPE in lowered.as_text(debug_info=True)) == uses_gpu_formulas(implementation)
    return compiled


def run(implementation, function, *args, kernels=BOTH):
    return compile_with(implementation, function, *args, kernels=kernels)(*args)


def both_primitives(implementation, alpha=ALPHA, epsilon=1e-6):
    def function(x, gx, gamma, beta, dy):
        options = {"alpha": alpha, "implementation": implementation}
        forward = deep_norm_fwd(x, gx, gamma, beta, epsilon=epsilon, **options)
        gradients = deep_norm_grad(dy, x, gx, gamma, forward.mean, forward.rstd, **options)
        results = forward._asdict() | gradients._asdict()
        if implementation == "gpu_grad" and dy.dtype == x.dtype:
            norm = functools.partial(deep_norm, epsilon=epsilon, feature_ndim=gamma.ndim, **options)
            # Widened, so that their gradients are not rounded.
            arrays = x, gx, *(array.astype(forward.rstd.dtype) for array in (gamma, beta))
            gradients = with_vjp(norm)(*arrays, dy)[1:]
            results |= dict(zip(("dx", "dgx", "dgamma", "dbeta"), gradients, strict=True))
            results["y"] = norm(x, gx, gamma, beta)
        return results

    return function


def solve(implementation, case, alpha=ALPHA, epsilon=1e-6):
    """Every result of both primitives, by name."""
    return jax.device_get(
        run(implementation, both_primitives(implementation, alpha, epsilon), *case)
    )


def ours(implementation, rate=RATE, **options):
    """A function of `deep_norm`'s arrays. Without gx, it is `layer_norm` or `rms_norm`."""

    def norm(x, gx=None, gamma=None, beta=None, **arrays):
        settings = options | arrays | {"implementation": implementation}
        if gx is None:
            function = rms_norm if settings.pop("norm", "layer") == "rms" else layer_norm
            return function(x, gamma, beta, **settings)
        defaults = {"alpha": ALPHA, "dropout_rate": rate if "dropout_key" in arrays else 0}
        return deep_norm(x, gx, gamma, beta, **defaults | settings)

    return norm


def plain(
    x,
    gx=None,
    gamma=None,
    beta=0,
    *,
    alpha=ALPHA,
    branch_bias=0,
    branch_scale=1,
    dropout_key=None,
    norm="layer",
    zero_centered_gamma=False,
    return_sum=False,
    feature_ndim=None,
):
    """What a user would write without us."""
    ndim, h = feature_ndim or gamma.ndim, x
    if gx is not None:
        branch = gx + branch_bias
        if dropout_key is not None:
            keep = dropout_mask(dropout_key, RATE, x.shape, feature_ndim=ndim)
            branch = jnp.where(keep, branch / (1 - RATE), 0)
        h = alpha * x + branch * branch_scale
    axes, scale = tuple(range(-ndim, 0)), gamma + 1 if zero_centered_gamma else gamma
    c = h - h.mean(axes, keepdims=True) if norm == "layer" else h
    y = c / jnp.sqrt((c * c).mean(axes, keepdims=True) + 1e-6) * scale + beta
    return (y, h) if return_sum else y


def with_vjp(function):
    """(*arrays, dy) -> (y, *the arrays' gradients)"""

    def both(*arrays):
        y, vjp = jax.vjp(function, *arrays[:-1])
        return y, *vjp(arrays[-1])

    return both


def with_gradients(norm, only=None):
    """(case, dy) -> y and the gradients, by name: of `only` these arrays, or of all but the key.

    With `return_sum`, dy is the pair (dy, dh), and h is among the results.
    """

    def function(case, dy):
        moved = {name: case[name] for name in only or case.keys() - {"dropout_key"}}
        y, gradients = with_vjp(lambda moved: norm(**case | moved))(moved, dy)
        outputs = dict(zip("yh", jax.tree.leaves(y), strict=False))
        return outputs | {f"d{name}": gradient for name, gradient in gradients.items()}

    return function


def mapped(norm, axes):
    """`jax.vmap` for a function of a case's arrays, with an axis or None for each name."""
    return lambda **case: jax.vmap(lambda case: norm(**case), [axes])(case)


def gradients(implementation, case, dy, only=None, **options):
    function = with_gradients(ours(implementation, **options), only)
    expected = kernels_for(implementation, **options)
    return jax.device_get(run(implementation, function, case, dy, kernels=expected))


def check(implementation, case, dy, **options):
    """Runs the case, holds all results to the oracle, and returns them."""
    results = gradients(implementation, case, dy, **options)
    for name, result in results.items():
        like = jax.tree.leaves(dy)[0] if name == "y" else case[name[1:] or "x"]
        assert (result.dtype, result.shape) == (like.dtype, like.shape)
    oracle.assert_case_within(results, case, dy, bounds(implementation, by_grad=True), **options)
    return results


def kept(differentiated, has_branch=True, **options):
    """The names of the activations that the backward keeps, if these arrays are differentiated."""
    case, dy = forms.inputs((8, 64), forms.FUSED if has_branch else {}, has_branch=has_branch)
    norm, moved = ours(None, **options), {name: case[name] for name in differentiated}
    outputs, vjp = jax.vjp(lambda moved: norm(**case | moved), moved)
    known = case | dict(zip("yh", jax.tree.leaves(outputs), strict=False))
    large = [leaf for leaf in jax.tree.leaves(vjp) if np.size(leaf) >= dy.size]
    names = {name for name in known for leaf in large if np.array_equal(leaf, known[name])}
    assert len(names) == len(large)
    return names


def assert_close(results, references, bound=1e-5):
    assert jax.tree.structure(results) == jax.tree.structure(references)
    for result, reference in zip(*map(jax.tree.leaves, (results, references)), strict=True):
        assert result.dtype == reference.dtype
        reference = np.asarray(reference).astype(np.float64)
        assert oracle.error(result, reference) <= bound
        assert oracle.worst_error(result, reference, by_rows=False) <= oracle.WORST * bound


def _merged(norm):
    """With one result that depends on both y and h, for a transform that is written for one."""

    def function(*arrays, **named):
        outputs = norm(*arrays, **named)
        return outputs[0] + jnp.sin(outputs[1]) if isinstance(outputs, tuple) else outputs

    return function


def matches_plain(implementation, transform, *args, kernels=None, **options):
    """`transform(norm)` gives the same with ours as with plain jnp, and keeps the custom calls."""
    function = transform(_merged(ours(implementation, **options)))
    kernels = kernels or kernels_for(implementation, **options)
    compiled = compile_with(implementation, function, *args, kernels=kernels)
    theirs = functools.partial(plain, **{n: options[n] for n in options.keys() & oracle.FORMULA})
    references = jit(transform(_merged(theirs)))(*args)
    bound = oracle.VENDOR_BOUNDS[oracle.F32] if is_ascend(implementation) else 1e-5
    assert_close(compiled(*args), references, bound)
    return compiled


def python(*arguments, returncode=0, **environment):
    """Runs a new interpreter in the repository's root, and returns all that it printed."""
    if "\n" in str(arguments[0]):
        arguments = ("-c", textwrap.dedent(arguments[0]), *arguments[1:])
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert done.returncode == returncode, done.stdout
    return done.stdout
