"""What XLA's real GPU compiler makes of the op, for an H100. Nothing is run."""

import importlib
import math
import re
import shutil

import jax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from benchmarks.gpu import h100, models, traffic
from jax_deepnorm import deep_norm_fwd
from jax_deepnorm._backends.xla.gpu import runs
from jax_deepnorm._ffi.modules import NATIVE
from tests.support import forms, harness, stand_ins
from tests.support.harness import with_vjp
from tests.support.oracle import BF16, F16, F32

pytestmark = pytest.mark.h100

SHAPE = (32, 512, 1024)
ELEMENTS = math.prod(SHAPE)


@pytest.fixture(autouse=True)
def compilation_cache():
    """Overrides the suite's: only a card could load what it would store."""


def operands(dtype, gx_dtype=None, cards=1, spec=("cards",)):
    """x, gx, gamma, beta and dy."""
    sharding = NamedSharding(h100.mesh(cards), PartitionSpec(*spec))
    x = jax.ShapeDtypeStruct(SHAPE, dtype, sharding=sharding)
    vector = jax.ShapeDtypeStruct(SHAPE[-1:], F32)
    return x, x.update(dtype=gx_dtype or dtype), vector, vector, x


def collectives(compiled):
    """Each kind, and the most elements in any array of its results."""
    largest = {}
    pattern = r" = (.*?) (all-\w+|collective-permute|reduce-scatter)(?:-start)?\("
    for results, kind in re.findall(pattern, compiled.as_text()):
        for shape in re.findall(r"\[([\d,]+)\]", results):
            size = math.prod(map(int, shape.split(",")))
            largest[kind] = max(largest.get(kind, 0), size)
    return largest


def passes(compiled):
    """The kernels that move at least a 16-bit activation."""
    return [kernel for kernel, moved in h100.traffic(compiled).items() if moved >= 2 * ELEMENTS]


def test_the_cuda_module_imports_without_a_card():
    module = importlib.import_module("_jax_deepnorm_cuda")
    assert module.architectures == "90"
    assert module.cuda.keys() == NATIVE.load().cpu.keys()
    assert all(stages.keys() == {"initialize", "execute"} for stages in module.cuda.values())


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine with no driver")
def test_the_real_runtime_says_that_there_is_no_driver():
    with pytest.raises(RuntimeError, match=r"90, but there is no NVIDIA driver.*CUDAARCHS"):
        importlib.import_module("_jax_deepnorm_cuda").probe(0)


@pytest.mark.parametrize("name", ["cuda", "cuda_block", "cuda_no_branch"])
def test_stored_exports_compile(stored, name):
    artifact = stored(name)
    sizes = lambda aval: [5 if jax.export.is_symbolic_dim(d) else d for d in aval.shape]  # noqa: E731
    arrays = [jax.ShapeDtypeStruct(sizes(aval), aval.dtype) for aval in artifact.in_avals]
    arguments, _ = artifact.in_tree.unflatten(arrays)
    targets = harness.targets(h100.compile_for(artifact.call, *arguments).as_text())
    assert targets and targets == harness.targets(artifact.mlir_module())


@pytest.mark.parametrize("cards", [1, 8])
@pytest.mark.parametrize("name", [None, "cuda"])
def test_forward(name, cards):
    compiled = h100.compile_for(harness.ours(name), *operands(BF16, cards=cards)[:4], cards=cards)
    assert harness.targets(compiled.as_text()) == ({"cuda_fwd_block"} if name else set())
    assert collectives(compiled) == {}
    assert compiled.output_shardings.shard_shape(SHAPE)[0] == SHAPE[0] // cards


@pytest.mark.parametrize(
    ("cards", "save", "dtype"),
    [(1, "inputs", F32), (1, "output", BF16), (8, "inputs", BF16), (8, "output", F32)],
    ids=str,
)
@pytest.mark.parametrize("name", [None, "cuda"])
def test_gradient(name, cards, save, dtype):
    function = with_vjp(harness.ours(name, save=save))
    compiled = h100.compile_for(function, *operands(dtype, cards=cards), cards=cards)
    assert harness.targets(compiled.as_text()) == (
        {"cuda_fwd_block", "cuda_bwd_block"} if name else set()
    )
    exchanged = collectives(compiled)
    assert list(exchanged) == (["all-reduce"] if cards > 1 else [])
    assert exchanged.get("all-reduce", 0) <= 2 * SHAPE[-1]  # dgamma and dbeta.
    for activation in compiled.output_shardings[:3]:
        assert activation.shard_shape(SHAPE)[0] == SHAPE[0] // cards


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_default_shares_only_statistics_across_a_sharded_feature_axis(dtype):
    arrays = operands(dtype, cards=8, spec=(None, None, "cards"))
    compiled = h100.compile_for(with_vjp(harness.ours(None)), *arrays, cards=8)
    assert 0 < max(collectives(compiled).values()) <= 8 * SHAPE[0] * SHAPE[1]


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_on_an_explicit_mesh_it_moves_no_more_than_jnp(dtype):
    mesh = Mesh(h100.mesh(8).devices, ("cards",), axis_types=(AxisType.Explicit,))
    split = lambda a: NamedSharding(mesh, PartitionSpec(*[None] * (a.ndim - 1), "cards"))  # noqa: E731
    arrays = [array.update(sharding=split(array)) for array in operands(dtype)]

    def plain(*arrays):
        return harness.plain(*(array.astype(F32) for array in arrays)).astype(dtype)

    ours, theirs = (
        h100.compile_for(with_vjp(norm), *arrays, cards=8) for norm in (harness.ours(None), plain)
    )
    assert collectives(ours) == {"all-reduce": 2 * SHAPE[0] * SHAPE[1]}
    assert sum(h100.traffic(ours).values()) <= sum(h100.traffic(theirs).values())


@pytest.mark.parametrize("name", [None, "cuda"])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_forward_mode_moves_the_same_bytes_for_each_token_as_for_a_batch(name, dtype):
    axes = (0, 0, None, None)
    per_token = jax.vmap(jax.vmap(harness.ours(name, forward_mode=True), axes), axes)
    mapped, batched = (
        sum(h100.traffic(h100.compile_for(with_vjp(norm), *operands(dtype))).values())
        for norm in (per_token, harness.ours(name))
    )
    assert mapped == batched


@pytest.mark.parametrize("dtypes", [(F32, F32), (BF16, BF16), (F16, F16), (F32, BF16)], ids=str)
@pytest.mark.parametrize("options", [{}, {"forward_mode": True}, {"norm": "rms"}], ids=str)
def test_y_alone_is_one_kernel(dtypes, options):
    norm = harness.ours(None, **options)
    assert len(h100.traffic(h100.compile_for(norm, *operands(*dtypes)[:4]))) == 1


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_multiprocessor_holds_two_blocks_of_that_kernel(dtype):
    """With room for one, it takes a third longer on a card."""
    norm, arrays = harness.ours(None), operands(dtype)[:4]
    (launch,), (registers,) = h100.launches(norm, *arrays).values(), h100.registers(norm, *arrays)
    assert 2 * launch.threads * registers <= 2**16


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_16_bit_gradient_stores_nothing_in_float32(dtype):
    def function(*arrays):
        y, _, *rest = with_vjp(harness.ours(None))(*arrays)
        return y, *rest

    kernels = passes(h100.compile_for(function, *operands(dtype)))
    assert len(kernels) == 3  # y; the rows' sums; dgx, with dgamma and dbeta.
    assert max(kernel.size for kernel in kernels) < 4 * ELEMENTS


def operands_with_extras(dtype, cards=1):
    x, gx, vector, _, dy = operands(dtype, cards=cards)
    case = {"x": x, "gx": gx} | dict.fromkeys(("gamma", "beta", "branch_bias"), vector)
    return case | {"dropout_key": jax.ShapeDtypeStruct((2,), "uint32")}, dy


@pytest.mark.parametrize("name", [None, "cuda"])
def test_each_card_makes_its_own_part_of_the_mask(name):
    function = harness.with_gradients(harness.ours(name))
    compiled = h100.compile_for(function, *operands_with_extras(BF16, cards=8), cards=8)
    kernels = {"cuda_fwd_block", "cuda_bwd_block"} if name else set()
    assert harness.targets(compiled.as_text()) == kernels
    exchanged = collectives(compiled)
    assert list(exchanged) == ["all-reduce"] and exchanged["all-reduce"] <= 3 * SHAPE[-1]
    assert not re.search(r"\[(32,512|16384)[,\]]", compiled.as_text())  # No card has all rows.


@pytest.mark.parametrize("options", [{}, forms.RMS | forms.SUM], ids=str)
def test_with_our_kernels_the_block_is_one_pass_each_way(options):
    (case, dy), norm = operands_with_extras(BF16), harness.ours("cuda", **options)
    compiled = h100.compile_for(harness.with_gradients(norm), case, (dy, dy) if options else dy)
    assert [kernel.opcode for kernel in passes(compiled)] == ["custom-call"] * 2


def test_the_block_stores_nothing_in_float32():
    function = harness.with_gradients(harness.ours(None))
    text = h100.compile_for(function, *operands_with_extras(BF16)).as_text().partition("\nENTRY")[2]
    assert "bf16[32,512,1024]" in text and not re.search(r"f32\[(32,512|16384),1024\]", text)


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_a_pre_norm_step_stores_nothing_in_float32(norm):
    x, gx, gamma, _, dy = operands(BF16)
    function = harness.with_gradients(harness.ours(None, **forms.PRE_NORM | {"norm": norm}))
    kernels = passes(h100.compile_for(function, {"x": x, "gx": gx, "gamma": gamma}, (dy, dy)))
    assert kernels and max(kernel.size for kernel in kernels) < 4 * ELEMENTS


def passes_saved(case):
    """How many fewer arrays of the stream's size each layer moves than with Flax's norm."""
    return traffic.count(case, models.FLAX)[0] - traffic.count(case, "default")[0]


@pytest.mark.parametrize(
    ("dtypes", "form", "mode", "shape", "split"),
    [
        ("float32", "layer", models.TRAINING, (4, 1024, 1024), None),
        ("bfloat16", "layer", models.TRAINING, (4, 1024, 1024), None),
        ("mixed", "layer", models.TRAINING, (1, 4093, 1024), None),
        ("mixed", "pre-rms", models.TRAINING, (4, 1024, 1024), None),
        ("bfloat16", "pre-rms", models.DROPOUT, (4, 1024, 1024), None),
        ("bfloat16", "pre-rms", models.TRAINING, (32, 1024, 1024), 0),
        ("float32", "layer", models.BIAS, (4, 8192, 1024), 1),
        ("mixed", "LayerNorm", models.TRAINING, (4, 1024, 1024), None),
        ("bfloat16", models.ADA_LN, models.TRAINING, (16, 256, 1024), None),
    ],
    ids=str,
)
def test_with_4096_rows_the_sums_over_rows_save_a_pass(dtypes, form, mode, shape, split):
    assert passes_saved(models.Case("stack", dtypes, form, mode, shape, 2, split)) > 1


def test_without_runs_they_do_not(monkeypatch):
    monkeypatch.setattr(runs, "choose", lambda *_: None)
    case = models.Case("stack", "float32", "layer", models.TRAINING, (2, 2048, 1024), 2)
    assert passes_saved(case) < 1


def test_with_many_rows_fuse_moves_and_holds_no_more_than_flax():
    case = models.Case("stack", "bfloat16", "LayerNorm", models.TRAINING, SHAPE, 4)
    (moved, held), (flax_moved, flax_held) = (traffic.count(case, n) for n in ("default", "Flax"))
    assert moved <= flax_moved and held <= flax_held


@pytest.mark.parametrize(("form", "dtypes"), [("post-LayerNorm", "bfloat16"), ("RMSNorm", "mixed")])
def test_a_fused_block_moves_and_holds_less_than_the_models_own(form, dtypes):
    case = models.Case("stack", dtypes, form, models.DROPOUT, SHAPE, models.LAYERS["stack"])
    (moved, held), (flax_moved, flax_held) = (traffic.count(case, n) for n in ("default", "Flax"))
    assert moved < 0.95 * flax_moved and held <= flax_held


def test_with_many_rows_a_post_norms_sublayer_needs_no_pass_for_its_bias():
    """Each layer then has the forward, the sums along rows, and one kernel for all the rest."""
    case = models.Case("stack", "bfloat16", "layer", models.TRAINING, SHAPE, 4)
    step, arguments, _ = traffic.program(case, "default")
    kernels = passes(h100.compile_for(step, *arguments))
    ours = [k for k in kernels if k.opcode == "fusion" and "gemm" not in k.name]
    assert len(ours) == 3 * case.layers


def test_on_eight_cards_no_dy_is_held_until_the_all_reduce():
    """That would be one more array for each layer than on one card."""
    case = models.Case("stack", "float32", "layer", models.TRAINING, (16, 1024, 2048), 4, 0)
    assert traffic.count(case, "default")[1] <= traffic.count(case, models.FLAX)[1]


@pytest.mark.parametrize("spec", [("cards",), (None, "cards")], ids=["batch", "sequence"])
def test_runs_of_rows_are_not_gathered(spec):
    arrays = operands(BF16, cards=8, spec=spec)
    compiled = h100.compile_for(with_vjp(harness.ours(None)), *arrays, cards=8)
    assert collectives(compiled) in ({"all-reduce": n * SHAPE[-1]} for n in (1, 2))


@pytest.mark.parametrize("width", [32, 100, 768, 5120, 2**14])
def test_threads_share_a_rows_statistics_as_in_the_stand_in(width):
    """The mean's accuracy rests on that order."""
    x = jax.ShapeDtypeStruct((1024, width), F32)
    launches = h100.launches(lambda x: deep_norm_fwd(x, x, alpha=2).rstd, x)
    (launch,) = (size for name, size in launches.items() if "reduce" in name)
    threads = launch.blocks * launch.threads / 1024
    assert threads >= max(width / stand_ins.MOST_FOR_A_THREAD, stand_ins.WARP)


def test_the_count_of_bytes():
    x = operands(F32, BF16)
    compiled = h100.compile_for(lambda x, gx: (x + gx) * x, *x[:2])
    assert list(h100.traffic(compiled).values()) == [(4 + 2 + 4) * ELEMENTS]
    loop = h100.compile_for(lambda x: jax.lax.fori_loop(0, 99, lambda _, x: x @ x.mT @ x, x), x[0])
    with pytest.raises(ValueError, match="cannot count"):
        h100.traffic(loop)
