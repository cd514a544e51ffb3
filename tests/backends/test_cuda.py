"""What is particular to the CUDA backend, as far as it can be seen without a GPU."""

import ctypes
import itertools
import os
import re
import types
from typing import NamedTuple

import jax
import numpy as np
import pytest

from jax_deepnorm import __main__ as report
from jax_deepnorm import _self_check
from jax_deepnorm._backends import cuda
from jax_deepnorm._backends.choice import TABLE
from tests.support import forms, harness, oracle, stand_ins
from tests.support.harness import with_vjp
from tests.support.oracle import BF16, F16, F32


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    stand_ins.pose_on_cpu("cuda", monkeypatch)


def lowered(function, *arguments):
    return jax.jit(function).lower(*jax.eval_shape(lambda: arguments)).as_text()


@pytest.mark.parametrize(
    ("options", "dtypes", "results"),
    [
        ({}, (BF16, BF16), "dgx dbeta dgamma"),
        ({"alpha": "G", "branch_bias": "G"}, (F32, F32), "dgx dbeta dgamma dalpha dbranch_bias"),
        ({}, (F32, BF16), "dx dgx dbeta dgamma"),
        (forms.USUAL, (BF16, BF16), "dx dgx dbeta dgamma dbranch_bias"),
    ],
    ids=str,
)
def test_one_kernel_each_way_which_stores_dx_only_if_it_must(options, dtypes, results):
    function = harness.with_gradients(harness.ours("cuda", norm="rms"))
    text = lowered(function, *forms.inputs((4, 8), options, *dtypes))
    assert text.count("custom_call @jax_deepnorm_cuda") == 2 and f'-> {results}"' in text


@pytest.mark.parametrize(
    ("rows", "expected"), [(8, 0), (9, 2), (1024, 128), (2048, 256), (10**6, 256)]
)
def test_xla_owns_a_workspace_that_is_small_beside_the_activations(rows, expected):
    """At 2,048 rows, it has a slab for each multiprocessor of the largest card."""
    text = lowered(with_vjp(harness.ours("cuda")), *oracle.inputs((rows, 8)))
    slabs = int(re.search(r"cuda_bwd.*tensor<1x(\d+)x2x8xf32>\)", text)[1])
    assert slabs == expected


class Counts(NamedTuple):
    """As in the stand-in's cuda_runtime_api.h."""

    streamed: int
    staged: int
    cached: int
    barriers: int
    loaded_kernels: int


def counted(function, *arguments):
    counts = (ctypes.c_longlong * len(Counts._fields)).in_dll(
        stand_ins.platforms(), "fake_cuda_counts"
    )
    before = np.array(counts)
    jax.block_until_ready(function(*arguments))
    return Counts(*(np.array(counts) - before).tolist())


UNUSED_CARDS = itertools.count(100, 100)


@pytest.fixture
def fresh_cards(monkeypatch):
    """Nothing is loaded on them yet. This gives the first one's number."""
    first = next(UNUSED_CARDS)
    monkeypatch.setenv("FAKE_CUDA_FIRST_DEVICE", str(first))
    return first


@pytest.mark.parametrize(
    ("architecture", "width", "dtypes", "forward_reads", "backward_reads", "staged"),
    [
        (90, 768, (F32, BF16), 1, 1, True),
        (90, 5120, (F16, F16), 1, 1, True),
        (90, 8192, (F32, F32), 1, 1, True),
        (75, 8192, (F32, F32), 1, 1, False),
        (90, 16384, (F32, F32), 1, 1, False),
        (90, 16392, (BF16, BF16), 3, 2, False),
    ],
    ids=str,
)
def test_reads_of_each_input(
    architecture, width, dtypes, forward_reads, backward_reads, staged, fresh_cards, monkeypatch
):
    monkeypatch.setenv("FAKE_CUDA_ARCHITECTURE", str(architecture))
    (case, dy), norm = forms.inputs((7, width), forms.USUAL, *dtypes), harness.ours("cuda")
    inputs = case["x"].nbytes + case["gx"].nbytes
    forward = counted(jax.jit(lambda case: norm(**case)), case)
    assert forward.streamed == forward_reads * inputs
    assert (forward.barriers == 0) == (width <= 1024)
    both = counted(jax.jit(harness.with_gradients(norm)), case, dy)
    assert both.streamed + both.staged - forward.streamed == backward_reads * (inputs + dy.nbytes)
    assert both.staged == staged * (inputs + dy.nbytes)


@pytest.mark.parametrize(("width", "is_held"), [(8192, True), (8200, False)])
def test_the_backward_reads_gamma_once_for_all_of_a_blocks_rows(width, is_held):
    """The stand-in has five multiprocessors."""
    case, norm = oracle.inputs((50, width), BF16), harness.ours("cuda")
    both, forward = counted(jax.jit(with_vjp(norm)), *case), counted(jax.jit(norm), *case[:4])
    assert (both.cached - forward.cached < 50 * case.gamma.nbytes / 2) == is_held


def test_every_kernel_is_loaded_on_each_card_before_any_runs(fresh_cards):
    """The stand-in refuses to load one in the execute stage, and to launch one that it has not."""
    function, case = jax.jit(with_vjp(harness.ours("cuda"))), oracle.inputs((4, 64))
    first, second = (jax.device_put(case, device) for device in jax.devices("cpu")[:2])
    loaded = counted(function, *first).loaded_kernels
    assert loaded == counted(function, *second).loaded_kernels > 30
    for shape, dtypes in [((3, 1001), (F32, F32)), ((9, 8192), (F32, F16)), ((2, 16392), (BF16,))]:
        other = jax.device_put(oracle.inputs(shape, *dtypes), jax.devices("cpu")[1])
        assert counted(function, *other).loaded_kernels == 0


def test_the_stand_in_notices_a_kernel_that_was_not_loaded_in_time(fresh_cards, monkeypatch):
    launches = stand_ins.platforms().cuda_launches
    launches.restype = ctypes.c_bool
    assert launches(fresh_cards, fresh_cards) and not launches(fresh_cards, fresh_cards + 1)
    monkeypatch.setenv("FAKE_CUDA_SKIP_INITIALIZE", "1")
    with pytest.raises(jax.errors.JaxRuntimeError, match="would be loaded beside a collective"):
        harness.solve("cuda", oracle.inputs((4, 64)))


def test_a_sum_over_rows_keeps_an_inf():
    case = oracle.inputs((300, 64))
    case.dy[7, 5] = np.inf
    assert harness.solve("cuda", case)["dbeta"][5] == np.inf


def test_every_launch_is_checked():
    case = oracle.inputs((20, 17000))
    function = harness.compile_with("cuda", harness.both_primitives("cuda"), *case)
    for launch in range(4):  # The forward, and the wide backward's three.
        stand_ins.platforms().fake_cuda_fail_launch(launch)
        with pytest.raises(Exception, match="cudaLaunchKernelEx failed: invalid configuration"):
            jax.block_until_ready(function(*case))
    oracle.assert_within(function(*case), oracle.solve(case, oracle.ALPHA))


@pytest.fixture
def probing(fresh_cards, monkeypatch):
    """Gives the backend its real `prepare` again, with the stand-in as its module."""

    def probe(ordinal):
        text, function = ctypes.c_char_p(), stand_ins.platforms().cuda_probe
        function.restype = ctypes.c_bool
        if not function(int(os.environ["FAKE_CUDA_FIRST_DEVICE"]) + ordinal, ctypes.byref(text)):
            raise RuntimeError(text.value.decode())
        return text.value.decode()

    module = types.SimpleNamespace(probe=probe)
    modules = {**vars(cuda.modules), "register": lambda _: module}
    monkeypatch.setattr(cuda, "modules", types.SimpleNamespace(**modules))
    monkeypatch.setattr(cuda, "_probe", cuda._probe.__wrapped__)
    monkeypatch.delattr(TABLE["cuda"], "prepare")


@pytest.mark.parametrize(
    ("architecture", "driver", "sentence"),
    [
        (70, 13020, r"for 75-real 90, but this card is sm_70; reinstall .* CUDAARCHS=70 "),
        (120, 13000, r"sm_120 card needs their PTX, .* supports CUDA 13\.0 .* CUDAARCHS=120"),
        (90, 12080, r"with CUDA 13\.2 .* supports CUDA 12\.8; update the driver, .* CUDAARCHS"),
    ],
)
def test_a_card_that_the_build_does_not_suit(architecture, driver, sentence, probing, monkeypatch):
    case, norm = oracle.inputs((3, architecture))[:4], harness.ours("cuda")
    compiled_elsewhere = jax.jit(norm).lower(*case).compile()
    monkeypatch.setenv("FAKE_CUDA_FIRST_DEVICE", str(next(UNUSED_CARDS)))
    monkeypatch.setenv("FAKE_CUDA_ARCHITECTURE", str(architecture))
    monkeypatch.setenv("FAKE_CUDA_DRIVER", str(driver))
    with pytest.raises(RuntimeError, match=f"implementation='cuda' cannot run: .*{sentence}"):
        jax.jit(norm).lower(*oracle.inputs((4, architecture))[:4])
    with pytest.raises(jax.errors.JaxRuntimeError, match=sentence):
        jax.block_until_ready(compiled_elsewhere(*case))


@pytest.mark.slow
def test_the_report_checks_it(probing, monkeypatch, capsys):
    few_rows = [case._replace(shape=(5, case.shape[1])) for case in _self_check.CASES]
    monkeypatch.setattr(_self_check, "CASES", few_rows)
    assert report._main() == 0
    output = capsys.readouterr().out
    assert re.search(r"cuda +ok +sm_90 card; built with CUDA 13\.2 for 75-real 90", output)


def test_the_report_finds_a_wrong_mask(monkeypatch, capsys):
    monkeypatch.setattr(_self_check, "CASES", [_self_check.Case((5, 64), "bfloat16", "bfloat16")])
    monkeypatch.setattr(_self_check, "dropout_mask", lambda key, rate, shape: np.ones(shape))
    assert report._main() == 1
    assert re.search(r"cuda +FAILED +\w+ has a relative error", capsys.readouterr().out)
