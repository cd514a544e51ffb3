"""Finding CANN, and what the card can do. Both are settled once, so most run in a new process."""

import itertools
import re

import jax
import numpy as np
import pytest

from jax_deepnorm import backends
from jax_deepnorm._ffi.modules import NATIVE
from tests.support import harness
from tests.support.stand_ins import CURRENT_LIBRARIES, install_cann

OLDER_LIBRARIES = {"ascendcl": "runtime", "nnopbase": "runtime", "opapi": "operators"}

ATTEMPT = """
    import sys
    import jax_deepnorm
    from tests.support import harness, oracle
    with open("/proc/self/maps") as maps:
        assert "libfake" not in maps.read(), "importing must not load CANN"
    print(jax_deepnorm.backends()[3])
    for dtype, width in zip(sys.argv[1::2], sys.argv[2::2]):
        case = oracle.inputs((3, int(width)), dtype, parameter_dtype=dtype)
        try:
            results = harness.solve("ascend", case)
            oracle.assert_within(results, oracle.solve(case, oracle.ALPHA), oracle.VENDOR_BOUNDS)
            print(dtype, width, "ran")
        except (RuntimeError, ValueError) as error:
            print(dtype, width, "raised", error)
"""


def attempt(*calls, **environment):
    return harness.python(ATTEMPT, *(calls or ("float32", 16)), **environment)


@pytest.mark.release
def test_older_library_names_on_the_loader_path(tmp_path):
    home = install_cann(tmp_path, OLDER_LIBRARIES)
    output = attempt(ASCEND_HOME_PATH="", LD_LIBRARY_PATH=home / "lib64")
    assert "Ascend910B3, libopapi.so" in output and "16 ran" in output


@pytest.mark.parametrize(("split", "used"), [("operators", "opapi_nn"), ("forward_only", "opapi")])
@pytest.mark.release
def test_all_four_operator_symbols_come_from_one_library(tmp_path, split, used):
    home = install_cann(tmp_path, CURRENT_LIBRARIES | {"opapi_nn": split, "opapi": "operators"})
    output = attempt(ASCEND_HOME_PATH=home)
    assert f"{home}/lib64/lib{used}.so" in output and "16 ran" in output


@pytest.mark.release
def test_without_cann_the_error_names_what_was_tried(tmp_path):
    home = install_cann(tmp_path, {"acl_rt": "runtime", "nnopbase": "runtime"})
    error = attempt(ASCEND_HOME_PATH=home).split("16 raised")[1]
    assert f"ASCEND_HOME_PATH (now {home})" in error
    for tried in ("lib64/libopapi.so", "/usr/local/Ascend/cann/lib64/libacl_rt.so", "latest/lib64"):
        assert tried in error


@pytest.mark.release
def test_an_installation_without_the_operator_package_is_passed_over(tmp_path):
    home = install_cann(tmp_path / "toolkit", {"acl_rt": "runtime", "nnopbase": "runtime"})
    whole = install_cann(tmp_path / "whole")
    assert "16 ran" in attempt(ASCEND_HOME_PATH=home, LD_LIBRARY_PATH=whole / "lib64")


@pytest.mark.release
def test_the_split_libraries_never_meet_the_all_in_one(tmp_path):
    libraries = {"opapi_nn": "forward_only", "opapi_math": "forward_only", "opapi": "operators"}
    error = attempt(ASCEND_HOME_PATH=install_cann(tmp_path, CURRENT_LIBRARIES | libraries))
    assert "undefined symbol: aclnnDeepNormGradGetWorkspaceSize" in error.split("16 raised")[1]


@pytest.mark.release
def test_no_library_is_ever_unloaded(tmp_path):
    """Not one that turned out to be of no use, nor when someone else closes it too often."""
    script = """
        import _ctypes, ctypes, os, pathlib, jax_deepnorm
        assert not jax_deepnorm.backends()[3].available
        path = os.environ["ASCEND_HOME_PATH"] + "/lib64/libopapi_nn.so"
        handle = ctypes.CDLL(path, os.RTLD_NOLOAD)._handle
        for _ in range(2):
            _ctypes.dlclose(handle)
        assert "libfake_forward_only" in pathlib.Path("/proc/self/maps").read_text()
    """
    home = install_cann(tmp_path, CURRENT_LIBRARIES | {"opapi_nn": "forward_only"})
    harness.python(script, ASCEND_HOME_PATH=home)


@pytest.mark.release
def test_another_library_may_give_its_references_back(cann):
    script = """
        import ctypes, os
        from tests.support import harness, stand_ins
        from tests.backends.ascend.test_launch import CASE, assert_right
        theirs = stand_ins.FakeCann(os.environ["ASCEND_HOME_PATH"]).library
        assert theirs.aclInit(None) == theirs.aclrtSetDevice(0) == 0
        assert_right(harness.solve("ascend", CASE))
        remaining = ctypes.c_uint64()
        assert theirs.aclrtResetDevice(0) == 0
        assert theirs.aclFinalizeReference(ctypes.byref(remaining)) == 0
        assert remaining.value == 1
        assert_right(harness.solve("ascend", CASE))
    """
    harness.python(script)


BOTH_NORMS = """
    import jax_deepnorm
    from tests.support import forms, harness, oracle
    for norm in ("layer", "rms") * 2:
        try:
            harness.check("ascend", *forms.inputs((3, 16), {}), norm=norm)
            print(norm, "ran")
        except RuntimeError as error:
            print(norm, "raised", repr(str(error)))
    print(repr(jax_deepnorm.backends()[3]))
    from jax_deepnorm import __main__ as report
    print("exits with", report._main())
"""


@pytest.mark.parametrize(
    ("library", "unwritten", "broken", "cause"),
    [
        ("no_rms_norm", "", "rms", "lacks the operators for the RMS norm.*symbol: aclnnRmsNormGet"),
        ("no_deep_norm", "", "layer", "lacks the operators for the layer norm.*: aclnnDeepNormGet"),
        ("operators", "rrms", "rms", "rms norm's operators failed a known-answer check.*rstd has"),
        ("operators", "rms dgamma", "rms", "rms norm's operators failed a known-.*dgamma has a"),
        ("operators", "dgamma", "layer", "layer norm's operators failed a known-.*dgamma has a"),
    ],
)
@pytest.mark.release
def test_one_pair_runs_without_the_other(tmp_path, library, unwritten, broken, cause):
    home = install_cann(tmp_path, CURRENT_LIBRARIES | {"opapi_nn": library})
    output = harness.python(BOTH_NORMS, ASCEND_HOME_PATH=home, FAKE_CANN_UNWRITTEN=unwritten)
    *calls, status = output.splitlines()[:5]
    for line, norm in zip(calls, ("layer", "rms") * 2, strict=True):
        assert re.match(f"{norm} raised .*{cause}" if norm == broken else f"{norm} ran", line)
    assert re.search(f"available=True.*Ascend910B3.*but .*{cause}", status)
    # A wrong pair is a failure, and an absent one only a note.
    assert re.search(f"ascend +{'FAILED' if unwritten else 'ok'}", output)
    assert output.endswith(f"exits with {int(bool(unwritten))}\n")


@pytest.mark.release
def test_both_pairs_give_their_reasons(tmp_path):
    home = install_cann(tmp_path, CURRENT_LIBRARIES | {"opapi_nn": "no_deep_norm"})
    status = attempt(ASCEND_HOME_PATH=home, FAKE_CANN_UNWRITTEN="rrms").splitlines()[0]
    assert re.search("available=False.*lacks the operators for the layer.*rstd has a", status)


@pytest.mark.release
def test_that_check_passes_under_the_debugging_flags(cann):
    flags = dict.fromkeys(["JAX_DISABLE_JIT", "JAX_DEBUG_NANS", "JAX_ENABLE_X64"], 1)
    script = """
        import jax_deepnorm
        print(jax_deepnorm.backends()[3].available)
    """
    assert harness.python(script, **flags) == "True\n"


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("1", "card 1, Ascend910B3"),
        ("7", "aclrtSetDevice failed with status 107001: E107001: there is no device 7"),
        ("one", "JAX_DEEPNORM_ASCEND_DEVICE must be a card's number"),
    ],
)
@pytest.mark.release
def test_choosing_the_card(cann, card, expected):
    output = attempt(JAX_DEEPNORM_ASCEND_DEVICE=card)
    assert expected in output and ("16 ran" in output) == (card == "1")


@pytest.mark.release
def test_a_failed_start_can_be_tried_again(cann):
    script = """
        import os
        from jax_deepnorm import backends
        from tests.support.stand_ins import FakeCann
        cann = FakeCann(os.environ["ASCEND_HOME_PATH"])
        for call in ("aclInit", "aclrtSetDevice", "aclrtGetSocName",
                     "aclrtCreateEventExWithFlag", "aclrtCreateStream", "aclnnDeepNorm"):
            cann.fail(call)
            assert f"injected fault in {call}" in backends()[3].details
        assert backends()[3].available
        assert cann.count("live streams") == cann.count("live events") == 1
    """
    harness.python(script)


@pytest.mark.release
def test_the_310p(cann):
    calls = ("float32", 8, "float16", 19, "bfloat16", 64, "float32", 7, "float16", 15)
    output = attempt(*calls, FAKE_CANN_SOC="Ascend310P3")
    assert "float32 8 ran" in output and "float16 19 ran" in output
    assert "has no bfloat16 DeepNorm" in output
    assert "got rows of 28 bytes" in output and "got rows of 30 bytes" in output


@pytest.mark.slow
def test_the_310p_gets_its_statistics_by_both_routes(cann):
    script = """
        import os, pytest
        from tests.support import harness, oracle, stand_ins
        from tests.transforms.test_table import test_vmap_of_the_primitives
        stand_ins.pose_on_cpu("resident", pytest.MonkeyPatch())
        for route in ("ascend", "resident"):
            test_vmap_of_the_primitives(route, (0, 0, None, None, 0))
            test_vmap_of_the_primitives(route, (None, 2, 1, None, None))
            for shape in [(3, 1001), (16, 1024)]:
                case = oracle.inputs(shape, oracle.F16, parameter_dtype=oracle.F16)
                results, references = harness.solve(route, case), oracle.solve(case, oracle.ALPHA)
                oracle.assert_within(results, references, oracle.VENDOR_BOUNDS)
                oracle.assert_within(results, references, oracle.VENDOR_BOUNDS, ["rstd"])
                assert abs(results["mean"] - references["mean"]).max() < 1e-6
        assert stand_ins.FakeCann(os.environ["ASCEND_HOME_PATH"]).violations() == ""
    """
    harness.python(script, FAKE_CANN_SOC="Ascend310P3")


def test_an_unknown_dtype_is_not_taken_for_another():
    with pytest.raises(ValueError, match="got float8_e4m3fn"):
        NATIVE.load().ascend_refusal("Ascend910B3", False, "float8_e4m3fn", "float32", 4, 64)


@pytest.mark.release
def test_the_first_generation_is_refused_and_the_950_needs_no_workspace(cann):
    assert "has no DeepNorm operators for the Ascend910B;" in attempt(FAKE_CANN_SOC="Ascend910B")
    assert "16 ran" in attempt(FAKE_CANN_SOC="Ascend950PR_9599")


@pytest.mark.parametrize(
    ("socs", "supported"),
    [
        ("910B1 910B2C 910B4-1 910_9362 910_9392 310P1 310P7 950DT_9596 970X", True),
        ("910A 910B 910ProA 910ProB 910PremiumA 310B1 310B4", False),
    ],
)
def test_products(socs, supported):
    for soc, rms in itertools.product(socs.split(), [False, True]):
        reason = NATIVE.load().ascend_refusal(f"Ascend{soc}", rms, "float16", "float16", 4, 64)
        assert (reason == "") == supported


def test_two_billion_elements_are_refused_before_cann_sees_them(cann):
    def lower(rows):
        x = jax.ShapeDtypeStruct((2, rows, 1024), np.float16)
        return jax.jit(harness.ours("ascend")).lower(x, x)

    assert harness.targets(lower(2**20 - 1).as_text()) == {"ascend_fwd_block"}
    with pytest.raises(ValueError, match=r"below 2\^31, got 2097152 x 1024"):
        lower(2**20)


def test_offload_is_never_chosen_unasked(cann):
    assert backends()[3].available
    harness.run("cpu", harness.ours(None), *np.ones((2, 3, 8), "f"), kernels=["fwd"])
