"""The quick check of the backends that `make test` keeps out of tests/numerics."""

import itertools

import pytest

from tests.support import forms, harness, oracle
from tests.support.forms import Form
from tests.support.implementations import on
from tests.support.oracle import BF16, F16, F32

DTYPES = {"float32": (F32, F32), "bfloat16": (BF16, BF16), "float16": (F16, F16)}
DTYPES["mixed"] = F32, BF16

# Any two values from different columns meet in some row.
PAIRS = [
    ("bare", "layer", "inputs", "float32"),
    ("bare", "rms", "sum", "bfloat16"),
    ("bare", "layer", "output", "float16"),
    ("bare", "rms", "inputs", "mixed"),
    ("alone", "rms", "output", "float32"),
    ("alone", "layer", "inputs", "bfloat16"),
    ("alone", "rms", "inputs", "float16"),
    ("alone narrow-y", "layer", "inputs", "mixed"),
    ("extras", "rms", "sum", "float32"),
    ("extras", "layer", "output", "bfloat16"),
    ("extras", "rms", "inputs", "float16"),
    ("extras", "layer", "sum", "mixed"),
    ("gated", "layer", "inputs", "float32"),
    ("gated", "rms", "inputs", "bfloat16"),
    ("gated", "layer", "sum", "float16"),
    ("gated", "rms", "output", "mixed"),
]
OTHERS = [("adaLN", "layer", "sum", "bfloat16"), ("by-row", "rms", "sum", "float32")]


def check(implementation, arrays, norm, kept, dtypes):
    form, (dtype, gx_dtype) = Form.of(f"{arrays} {norm} {kept}"), DTYPES[dtypes]
    case, dy = form.inputs((3, 11, 72), dtype=dtype, gx_dtype=gx_dtype)
    dy = forms.cotangents(dy, h_dtype=dtype, **form.options)
    results = harness.gradients(implementation, case, dy, **form.options)
    bounds = harness.bounds(implementation, by_grad=True)
    if kept == "output" and dtype != F32:  # n inherits y's rounding, as in test_save_output.py.
        bounds = dict.fromkeys([F32, dtype], 2 * bounds[dtype])
    oracle.assert_case_within(results, case, dy, bounds, **form.options)


@on("ascend", "cuda", "gpu_jnp")
@pytest.mark.parametrize("row", PAIRS + OTHERS, ids=", ".join)
def test_pairs_of_options(implementation, row):
    check(implementation, *row)


@on("resident")
@pytest.mark.parametrize("row", PAIRS[:2], ids=", ".join)
def test_each_norm_by_ascends_other_route(implementation, row):
    check(implementation, *row)


@on("ascend", "resident", "cuda", "gpu_jnp")
def test_the_two_primitives(implementation):
    case = oracle.inputs((37, 203), BF16, parameter_dtype=BF16)
    results, references = harness.solve(implementation, case), oracle.solve(case, oracle.ALPHA)
    oracle.assert_within(results, references, harness.bounds(implementation))


def test_the_table_covers_every_pair():
    rows = [(arrays.split()[0], *rest) for arrays, *rest in PAIRS]
    for first, second in itertools.combinations(zip(*rows, strict=True), 2):
        missing = set(itertools.product(first, second)) - set(zip(first, second, strict=True))
        assert missing <= {("alone", "sum")}  # With no branch there is no sum.
