"""The launch path, seen from CANN's side. The `cann` fixture checks for leaks and misuse."""

import itertools

import jax
import numpy as np
import pytest

from tests.backends.test_handlers import ERRORS, named_call
from tests.support import forms, harness, oracle, stand_ins
from tests.support.oracle import BF16, F16, F32

CASE = oracle.inputs((8, 64))


def assert_right(results, case=CASE):
    oracle.assert_within(results, oracle.solve(case, oracle.ALPHA), oracle.VENDOR_BOUNDS)


def calls_during(cann, names, work):
    before = [cann.count(name) for name in names]
    jax.block_until_ready(work())
    return [cann.count(name) - count for name, count in zip(names, before, strict=True)]


def checked(norm):
    """A function that runs a norm's two operators once each, and checks what they give."""
    if norm == "layer":
        function = harness.compile_with("ascend", harness.both_primitives("ascend"), *CASE)
        return lambda: assert_right(jax.block_until_ready(function(*CASE)))
    case, dy = forms.inputs((8, 64), {})
    function = harness.with_gradients(harness.ours("ascend", norm=norm))
    function = harness.compile_with("ascend", function, case, dy)
    return lambda: oracle.assert_case_within(
        jax.device_get(function(case, dy)), case, dy, oracle.VENDOR_BOUNDS, norm=norm
    )


RUNTIME = ("aclrtMemcpy", "aclCreateTensor", "aclrtSynchronizeStream", "aclrtSetCurrentContext")
PHASES = ("GetWorkspaceSize", "", "GradGetWorkspaceSize", "Grad")


@pytest.mark.parametrize(
    ("norm", "call"),
    [
        (norm, call)
        for norm, name in [("layer", "aclnnDeepNorm"), ("rms", "aclnnRmsNorm")]
        for call in [*RUNTIME, *(name + phase for phase in PHASES)]
    ],
)
def test_a_fault_at_each_call(cann, norm, call):
    run = checked(norm)
    run()
    (times,) = calls_during(cann, [call], run)
    allocations, raised = cann.count("live allocations"), 0
    status = "returned null" if call == "aclCreateTensor" else "failed with status 507899"
    for skip in range(times):
        cann.fail(call, skip)
        try:
            run()
        except ERRORS as error:
            assert f"{call} {status}: " in str(error) and f"injected fault in {call}" in str(error)
            raised += 1
        cann.fail(call, times=0)
        assert cann.count("live tensors") == cann.count("live executors") == 0
        run()
    # Putting a thread's earlier context back is the one call whose failure is not reported.
    assert raised == times > 0 or (call == "aclrtSetCurrentContext" and raised > 0)
    assert cann.count("live allocations") == allocations


@pytest.mark.slow
def test_a_fault_at_each_allocation(cann):
    """With an empty pool, so that there is nothing to give back and try again with."""
    script = """
        import os, sys, jax
        from tests.support import harness, stand_ins
        from tests.backends.ascend.test_launch import CASE, assert_right
        cann = stand_ins.FakeCann(os.environ["ASCEND_HOME_PATH"])
        cann.fail("aclrtMalloc", int(sys.argv[1]))  # These are the known-answer check's.
        try:
            harness.solve("ascend", CASE)
        except Exception as error:
            print(error)
        assert cann.count("live tensors") == cann.count("live executors") == 0
        print("abandoned", cann.count("aclDestroyAclOpExecutor"))
        assert_right(harness.solve("ascend", CASE))
        assert cann.violations() == ""
    """
    for skip, abandoned in [(3, 0), (7, 1)]:  # The eighth is the workspace, between the phases.
        output = harness.python(script, skip)
        assert "aclrtMalloc failed with status 507899: E507899: injected fault" in output
        assert f"abandoned {abandoned}" in output


def test_out_of_memory_empties_the_pool_and_tries_again(cann):
    harness.solve("ascend", CASE)
    case = oracle.inputs((2500, 1000))
    cann.fail("aclrtMalloc")
    assert calls_during(
        cann, ["aclrtFree"], lambda: assert_right(harness.solve("ascend", case), case)
    )[0]


def test_buffers_and_the_workspace_are_reused(cann):
    harness.solve("ascend", CASE)
    names = ["aclrtMalloc", "aclrtSetDevice", "aclrtCreateStream", "aclnnDeepNormGrad"]
    assert calls_during(cann, names, lambda: harness.solve("ascend", CASE)) == [0, 0, 0, 1]


@pytest.mark.slow
def test_the_pool_keeps_64_blocks_and_one_gibibyte(cann):
    """An allocation serves requests down to half its size, so each of these needs a new one."""
    script = """
        import os
        from tests.support import harness, oracle, stand_ins
        cann = stand_ins.FakeCann(os.environ["ASCEND_HOME_PATH"])
        for power in range(0, 19, 2):
            harness.solve("ascend", oracle.inputs((2**power, 1)))
        print(cann.count("live allocations"))
        for mebibytes in (250, 770, 16):
            os.environ["FAKE_CANN_WORKSPACE"] = str(mebibytes << 20)
            harness.solve("ascend", oracle.inputs((1, 1)))
            print(cann.count("live bytes") >> 20)
    """
    blocks, _, full, trimmed = map(int, harness.python(script).split())
    assert blocks == 64
    assert 1020 <= full <= 1024  # Both large workspaces fit.
    assert trimmed == 770 + 16  # The least recently used has gone.


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [((BF16,) * 3, "bf16"), ((BF16, BF16, F32), "f32"), ((F16, BF16, F16), "f32")],
    ids=str,
)
def test_mixed_dtypes_are_widened(cann, dtypes, expected):
    text = jax.jit(harness.ours("ascend")).lower(*oracle.inputs((4, 32), *dtypes)[:4]).as_text()
    activation, parameter = f"tensor<1x4x32x{expected}>", f"tensor<1x32x{expected}>"
    assert f"({activation}, {activation}, {parameter}, {parameter})" in text


def test_empty_batches_never_reach_cann(cann):
    function, case = jax.jit(harness.both_primitives("ascend")), oracle.inputs((0, 8))
    assert calls_during(cann, ["aclCreateTensor"], lambda: function(*case)) == [0]


@pytest.mark.parametrize(("width", "staged"), [(64, False), (63, True)])
def test_the_resident_route_copies_only_misaligned_groups(cann, monkeypatch, width, staged):
    stand_ins.pose_on_cpu("resident", monkeypatch)
    case = oracle.inputs((8, width))
    function = jax.jit(jax.vmap(harness.both_primitives("resident"), (0, None, None, None, None)))
    arrays = (np.stack([case.gx, case.x]), *case[1:])
    assert_right({name: value[1] for name, value in function(*arrays).items()}, case)
    names = ["aclrtMemcpy", "aclrtMemcpyAsync", "aclnnDeepNorm", "aclnnDeepNormGrad"]
    blocking, queued, *launches = calls_during(cann, names, lambda: function(*arrays))
    # The plugin's part is one copy for each of 17 buffers. Ours are of gamma, dbeta and dgamma.
    assert (blocking, queued, launches) == (17 + 3 * staged, 0, [1, 2])


def test_the_resident_route_leaves_its_work_queued(cann, monkeypatch):
    stand_ins.pose_on_cpu("resident", monkeypatch)
    function = harness.compile_with(
        "resident", harness.ours("resident"), *CASE[:4], kernels=["fwd"]
    )
    names = ["aclrtSynchronizeStream", "aclrtRecordEvent"]
    # The plugin synchronises twice: to read the results, and before it destroys the stream.
    assert calls_during(cann, names, lambda: function(*CASE[:4])) == [2, 1]


@pytest.mark.parametrize(
    ("calls", "given_up"),
    [
        ({"aclrtSynchronizeStream": 1}, False),
        ({"aclrtSynchronizeStream": 1, "aclrtRecordEvent": 1}, False),
        ({"aclrtSynchronizeStream": 2, "aclrtRecordEvent": 1}, True),
        ({"aclrtSynchronizeStream": 1, "aclrtStreamWaitEvent": 1}, False),
    ],
    ids=str,
)
@pytest.mark.slow
def test_work_that_goes_on_after_a_failure_keeps_its_memory(cann, calls, given_up):
    """The stand-in reports any touch of memory that queued work still uses."""
    script = """
        import os, sys, jax
        from tests.support import harness, stand_ins
        from tests.backends.ascend.test_launch import CASE, assert_right
        cann = stand_ins.FakeCann(os.environ["ASCEND_HOME_PATH"])
        function = harness.compile_with("ascend", harness.both_primitives("ascend"), *CASE)
        assert_right(function(*CASE))
        before = cann.count("live allocations")
        for name, times in zip(sys.argv[1::2], sys.argv[2::2]):
            cann.fail(name, times=int(times))
        for _ in range(2):
            try:
                assert_right(jax.block_until_ready(function(*CASE)))
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                print(error)
        assert_right(function(*CASE))
        print("grew", cann.count("live allocations") > before)
    """
    output = harness.python(script, *itertools.chain(*calls.items()))
    assert "aclrtSynchronizeStream failed" in output and f"grew {given_up}" in output
    assert ("aclrtStreamWaitEvent failed" in output) == ("aclrtStreamWaitEvent" in calls)


@pytest.mark.parametrize(
    ("buffers", "gain"),
    [
        ("x gx gamma beta -> y mean rstd", 2),
        ("x gx gamma beta alpha -> y mean rstd", 1),
        ("x gx gamma beta -> y rrms", 1),
        ("x gamma beta -> y rrms", 1),
        ("x gx gamma -> y rrms", 1),
        ("dy x gamma rrms -> dx", 1),
        ("dy x gamma rrms -> dx dbeta dgamma", 1),
        ("dy h dh gamma rrms -> dgx dgamma", 1),
        ("dy h gamma rrms -> dx dgx dgamma", 1),
        ("dy y gamma beta rrms -> dx dgamma", 1),
        ("x gamma beta -> y mean rstd", 1),
        ("dy x gamma mean rstd -> dx dbeta dgamma", 1),
        ("x gx gamma beta -> y h mean rstd", 1),
        ("dy x gx gamma mean rstd -> dgx dbeta dgamma", 1),
        ("dy x gx gamma mean rstd -> dx dgx dgamma", 1),
        ("dy x gx gamma mean rstd -> dx dgx dbeta", 1),
        ("dy x gx gamma mean rstd -> dx dgx dbeta dgamma dbranch_bias", 1),
        ("dy x gx gamma rrms -> dx dgx dbeta dgamma", 1),
        ("dy y gamma beta rstd -> dx dgx dbeta dgamma", 1),
        ("dy h gamma mean rstd -> dx dgx dbeta dgamma", 1),
    ],
)
def test_what_the_operators_lack_is_refused(route, buffers, gain):
    with pytest.raises(ERRORS, match="on Ascend, a call must be the bare layer norm"):
        named_call(route, buffers, gain=gain)
