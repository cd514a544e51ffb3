"""What is particular to the CUDA backend, as far as it can be seen without a GPU."""

import ctypes
import re
import types

import jax
import numpy as np
import pytest

from jax_deepnorm import __main__ as report
from jax_deepnorm._backends import cuda
from jax_deepnorm._backends.choice import TABLE
from jax_deepnorm._trial import answers, race
from tests.support import block, harness, oracle, stand_ins
from tests.support.harness import with_gradients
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
        (block.USUAL, (BF16, BF16), "dx dgx dbeta dgamma dbranch_bias"),
    ],
    ids=str,
)
def test_one_kernel_each_way_which_stores_dx_only_if_it_must(options, dtypes, results):
    function = block.with_gradients(block.ours("cuda", norm="rms"))
    text = lowered(function, *block.inputs((4, 8), options, *dtypes))
    assert text.count("custom_call @jax_deepnorm_cuda") == 2 and f'-> {results}"' in text


@pytest.mark.parametrize(
    ("rows", "expected"), [(8, 0), (9, 2), (1024, 128), (2048, 256), (10**6, 256)]
)
def test_xla_owns_a_workspace_that_is_small_beside_the_activations(rows, expected):
    """At 2,048 rows, it has a slab for each multiprocessor of the largest card."""
    text = lowered(with_gradients(harness.ours("cuda")), *oracle.inputs((rows, 8)))
    slabs = int(re.search(r"cuda_bwd.*tensor<1x(\d+)x2x8xf32>\)", text)[1])
    assert slabs == expected


def counted(function, *arguments):
    """The bytes of activations that the kernels load, and the barriers that threads reach."""
    counts = (ctypes.c_longlong * 2).in_dll(stand_ins.platforms(), "fake_cuda_counts")
    before = np.array(counts)
    jax.block_until_ready(jax.jit(function)(*arguments))
    return np.array(counts) - before


@pytest.mark.parametrize(
    ("width", "dtypes", "forward_reads", "backward_reads"),
    [
        (768, (F32, BF16), 1, 1),
        (5120, (F16, F16), 1, 1),
        (16384, (F32, F32), 1, 1),
        (16392, (BF16, BF16), 3, 2),
    ],
    ids=str,
)
def test_reads_of_each_input(width, dtypes, forward_reads, backward_reads):
    (case, dy), norm = block.inputs((7, width), block.USUAL, *dtypes), block.ours("cuda")
    inputs = case["x"].nbytes + case["gx"].nbytes
    forward, barriers = counted(norm, case)
    assert forward == forward_reads * inputs and (barriers == 0) == (width <= 1024)
    both, _ = counted(block.with_gradients(norm), case, dy)
    assert both - forward == backward_reads * (inputs + dy.nbytes)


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
    oracle.assert_within(function(*case), oracle.solve(case, harness.ALPHA))


@pytest.fixture
def probing(monkeypatch):
    """Gives the backend its real `prepare` again, with the stand-in as its module."""

    def probe(ordinal):
        text, function = ctypes.c_char_p(), stand_ins.platforms().cuda_probe
        function.restype = ctypes.c_bool
        if not function(ordinal, ctypes.byref(text)):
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
    monkeypatch.setenv("FAKE_CUDA_ARCHITECTURE", str(architecture))
    monkeypatch.setenv("FAKE_CUDA_DRIVER", str(driver))
    with pytest.raises(RuntimeError, match=f"implementation='cuda' cannot run: .*{sentence}"):
        jax.jit(norm).lower(*oracle.inputs((4, architecture))[:4])
    with pytest.raises(jax.errors.JaxRuntimeError, match=sentence):
        jax.block_until_ready(compiled_elsewhere(*case))


def test_the_report_checks_and_times_it(probing, monkeypatch, capsys):
    monkeypatch.setattr(race, "CASES", [race.Case(16, 64, "bfloat16", 0.1)])
    monkeypatch.setattr(
        answers, "CASES", [c._replace(shape=(5, c.shape[1])) for c in answers.CASES]
    )
    counts = (ctypes.c_longlong * 2).in_dll(stand_ins.platforms(), "fake_cuda_counts")
    assert report._main() == 0
    output, before = capsys.readouterr().out, counts[0]
    assert re.search(r"cuda +ok +sm_90 card; built with CUDA 13\.2 for 75-real 90", output)
    assert re.search(r"16 +64 +bfloat16 +0\.1 +\d+ +\d+ +\d+\.\d\dx\nOn average", output)
    race.times(race.CASES[0])
    assert counts[0] > before


def test_the_report_does_not_time_a_wrong_kernel(monkeypatch, capsys):
    monkeypatch.setattr(answers, "CASES", [answers.Case((5, 64), "bfloat16", "bfloat16")])
    monkeypatch.setattr(answers, "dropout_mask", lambda key, rate, shape: np.ones(shape))
    assert report._main() == 1
    output = capsys.readouterr().out
    assert re.search(r"cuda +FAILED +\w+ has a relative error", output) and "average" not in output


@pytest.mark.parametrize(
    ("speedups", "advice"),
    [
        ([1.3, 0.99], "export JAX_DEEPNORM_IMPLEMENTATION=cuda"),
        ([1.5, 0.9], "loses at some shapes, so leave JAX_DEEPNORM_IMPLEMENTATION unset"),
        ([1.02, 1.01], "Keep the default"),
        ([0.5, 1.2], "Keep the default"),
    ],
)
def test_the_advice(speedups, advice):
    assert advice in race.advice(speedups)
