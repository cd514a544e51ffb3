"""What is particular to the RMS norm on Ascend. tests/numerics holds it to the oracle."""

import re

import jax
import numpy as np
import pytest

from jax_deepnorm import export_checks, rms_norm
from tests.backends.ascend.test_launch import calls_during
from tests.backends.test_handlers import ERRORS, raw_call
from tests.support import forms, harness, oracle
from tests.support.forms import PRE_NORM, RMS, USUAL
from tests.support.oracle import BF16, F16, F32

OPERATORS = ["aclnnRmsNorm", "aclnnRmsNormGrad", "aclnnDeepNorm", "aclnnDeepNormGrad"]


def inputs(dtype=F32, options=(), without=(), shape=(6, 40), gamma_dtype=F32):
    case, dy = forms.inputs(shape, dict(options), dtype)
    case["gamma"] = case["gamma"].astype(gamma_dtype)
    return {name: case[name] for name in case.keys() - set(without)}, dy


def handed_over(text):
    """The dtypes of x and gamma in the forward, and then in the backward."""
    calls = re.findall(r"@jax_deepnorm_\w+_(fwd|bwd)_block.* : \((.*)\) ->", text)
    dtypes = {part: re.findall(r"x(\w?f\d\d)>", operands) for part, operands in calls}
    return " ".join(dtypes["fwd"] + dtypes.get("bwd", [])[1:3])


@pytest.mark.parametrize(("norm", "expected"), [("rms", [1, 1, 0, 0]), ("layer", [0, 0, 1, 1])])
@pytest.mark.parametrize("without", [(), ("gx",)], ids=["branch", "alone"])
def test_each_norm_runs_on_its_own_pair(cann, route, norm, expected, without):
    case, dy = inputs(options={} if without else forms.FUSED, without=without)
    harness.check(route, case, dy, norm=norm)  # Any probe is then over.
    assert (
        calls_during(cann, OPERATORS, lambda: harness.gradients(route, case, dy, norm=norm))
        == expected
    )


@pytest.mark.parametrize(
    ("arrays", "formula", "expected"),
    [
        ({"without": ["gx", "beta"]}, RMS, "bf16 f32 bf16 f32"),
        ({"without": ["gx", "beta"], "gamma_dtype": BF16}, RMS, "bf16 bf16 bf16 bf16"),
        ({"without": ["gx", "beta"], "gamma_dtype": F16}, RMS, "bf16 f32 bf16 f32"),
        ({"without": ["beta"]}, PRE_NORM, "bf16 f32 bf16 f32"),
        ({"without": ["gx"]}, RMS, "f32 f32 bf16 f32"),  # y is rounded after beta.
        ({"without": ["beta"]}, RMS, "f32 f32 f32 f32"),  # It is the norm of the unrounded sum.
        ({"without": ["beta"], "options": USUAL}, PRE_NORM, "bf16 f32 f32 f32"),
        ({"without": ["beta"], "options": {"branch_bias": "G"}}, PRE_NORM, "bf16 f32 f32 f32"),
        ({"without": ["gx", "beta"]}, RMS | {"dtype": F32}, "f32 f32 f32 f32"),
    ],
    ids=str,
)
def test_16_bits_are_widened_only_to_save_a_rounding(cann, arrays, formula, expected):
    case, dy = inputs(BF16, **arrays)
    dy = forms.cotangents(dy.astype(formula.get("dtype", BF16)), **formula)
    function = harness.with_gradients(harness.ours("ascend", **formula))
    compiled = harness.compile_with("ascend", function, case, dy)
    assert handed_over(jax.jit(function).lower(case, dy).as_text()) == expected
    results = jax.device_get(compiled(case, dy))
    whole = {"beta": np.zeros(40, F32)} | case
    oracle.assert_case_within(results, whole, dy, oracle.VENDOR_BOUNDS, **formula)


@pytest.mark.parametrize("without", [(), ("gx",), ("beta",), ("gx", "beta")], ids=str)
def test_y_is_rounded_once(cann, without):
    """A second rounding would change about a quarter of the elements."""
    case, dy = inputs(BF16, without=without, shape=(64, 256))
    norm = harness.ours("ascend", **RMS)
    y = harness.run("ascend", lambda case: norm(**case), case, kernels=["fwd"])
    exact = oracle.solve_case({"beta": np.zeros(256)} | case, dy, **RMS)[0]["y"]
    assert np.mean(np.asarray(y) != exact.astype(BF16)) < 1e-3


@pytest.mark.parametrize(("dtype", "expected"), [(F16, "f32 f32"), (BF16, "bf16 f32")])
def test_an_export_in_float16_suits_the_310p_too(cann, dtype, expected):
    function = jax.jit(lambda x, gamma: rms_norm(x, gamma, implementation="ascend"))
    x, _, gamma, *_ = oracle.inputs((4, 32), dtype)
    artifact = jax.export.export(function, disabled_checks=export_checks())(x, gamma)
    assert handed_over(artifact.mlir_module()) == expected
    assert handed_over(function.lower(x, gamma).as_text()).endswith("16 f32")


def test_no_rows_never_reach_cann(cann):
    """Its backward would fail."""
    case, dy = inputs(shape=(0, 40))
    function = jax.jit(harness.with_gradients(harness.ours("ascend", **RMS)))
    function.lower(case, dy)
    assert calls_during(cann, OPERATORS, lambda: function(case, dy)) == [0] * 4
    np.testing.assert_array_equal(function(case, dy)["dgamma"], np.zeros(40))


@pytest.mark.parametrize("dtypes", [(F32, BF16, F32), (BF16, F16, BF16), (F32, F32, BF16)], ids=str)
def test_the_handler_refuses_other_dtypes(route, dtypes):
    x, gamma, y = zip([(1, 3, 16), (1, 16), (1, 3, 16)], dtypes, strict=True)
    options = {"buffers": "x gamma -> y rrms", "alpha": 1, "threshold": 0}
    with pytest.raises(ERRORS, match="must have one dtype, but for the RMS norm's float32 gamma"):
        raw_call(route, "fwd_block", [x, gamma], [y, ((1, 3, 1), F32)], **options)


@pytest.mark.slow
def test_the_310p_by_both_routes(cann):
    """The stand-in checks the dtypes, and the room after rstd and each group's dgamma."""
    script = """
        import jax, numpy as np, pytest
        from tests.backends.ascend.test_rms import handed_over, inputs, raw_call
        from tests.support import forms, harness, oracle, stand_ins
        from tests.support.oracle import BF16, F16, F32
        stand_ins.pose_on_cpu("resident", pytest.MonkeyPatch())
        for route in ("ascend", "resident"):
            widened = [(F16, F32, 64), (BF16, BF16, 19), (F16, F16, 8)]
            for dtype, gamma_dtype, width in [(F16, F16, 24), *widened]:
                case, dy = inputs(dtype, (), ["gx", "beta"], (5, width), gamma_dtype)
                function = jax.vmap(harness.with_gradients(harness.ours(route, norm="rms")))
                stacked = jax.tree.map(lambda a: np.stack([a, a]), (case, dy))
                print(handed_over(jax.jit(function).lower(*stacked).as_text()))
                results = harness.run(route, function, *stacked)
                for group in range(2):
                    found = {name: np.asarray(each[group]) for name, each in results.items()}
                    whole = case | {"beta": np.zeros(width)}
                    oracle.assert_case_within(found, whole, dy, oracle.VENDOR_BOUNDS, norm="rms")
        with pytest.raises(ValueError, match="cannot write rows under 32 bytes, got rows of 28"):
            harness.gradients("ascend", *inputs(shape=(3, 7)), norm="rms")
        x, gamma, rrms = ((1, 3, 16), F16), ((1, 16), F32), ((1, 3, 1), F32)
        with pytest.raises(Exception, match="takes gamma only in x's dtype"):
            raw_call("ascend", "fwd_block", [x, gamma], [x, rrms], buffers="x gamma -> y rrms",
                     alpha=1, threshold=0)
    """
    output = harness.python(script, FAKE_CANN_SOC="Ascend310P3")
    assert output.splitlines() == ["f16 f16 f16 f16", *["f32 f32 f32 f32"] * 3] * 2
