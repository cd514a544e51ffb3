"""Compiles our declarations against the vendor's headers, which may not be kept in this project.

Opt in with:
    pip download --no-deps torch-npu==2.14.0
    TORCH_NPU_WHEEL=torch_npu-2.14.0-*.whl pytest tests/backends/ascend/test_abi.py
"""

import os
import re
import zipfile

import pytest

from tests.support.builds import ROOT, check

SOURCE = """
#include <type_traits>
#include "acl/acl.h"
#include "ascend/acl.h"
namespace ours = deepnorm::acl;

// Our enums are distinct types, so compare signatures with the vendor's put in their place.
template <class T> struct Theirs { using type = T; };
template <> struct Theirs<ours::MemcpyKind> { using type = aclrtMemcpyKind; };
template <> struct Theirs<ours::MallocPolicy> { using type = aclrtMemMallocPolicy; };
template <class R, class... A>
struct Theirs<R(A...)> { using type = R(typename Theirs<A>::type...); };
#define SAME_FUNCTION(a, b) static_assert(std::is_same_v<Theirs<ours::a>::type, decltype(b)>);
#define SAME_VALUE(a, b) static_assert(int(ours::a) == int(b) && sizeof(ours::a) == sizeof(b));

SAME_VALUE(DataType::kFloat, ACL_FLOAT)
SAME_VALUE(DataType::kFloat16, ACL_FLOAT16)
SAME_VALUE(DataType::kBFloat16, ACL_BF16)
SAME_VALUE(Format::kND, ACL_FORMAT_ND)
SAME_VALUE(MemcpyKind::kHostToDevice, ACL_MEMCPY_HOST_TO_DEVICE)
SAME_VALUE(MemcpyKind::kDeviceToHost, ACL_MEMCPY_DEVICE_TO_HOST)
SAME_VALUE(MemcpyKind::kDeviceToDevice, ACL_MEMCPY_DEVICE_TO_DEVICE)
SAME_VALUE(MallocPolicy::kHugeFirst, ACL_MEM_MALLOC_HUGE_FIRST)
SAME_VALUE(kEventOrdersStreams, ACL_EVENT_SYNC)
SAME_VALUE(kSuccess, ACL_SUCCESS)
SAME_VALUE(kRepeatedInit, ACL_ERROR_REPEAT_INITIALIZE)
"""


@pytest.mark.skipif("TORCH_NPU_WHEEL" not in os.environ, reason="set TORCH_NPU_WHEEL to opt in")
def test_our_runtime_declarations_match_the_vendors(tmp_path):
    headers = "torch_npu/include/third_party/acl/inc"
    with zipfile.ZipFile(os.environ["TORCH_NPU_WHEEL"]) as wheel:
        wheel.extractall(tmp_path, [name for name in wheel.namelist() if name.startswith(headers)])
    # The wheel has the runtime's headers only, and none for tensors or operators.
    table = (ROOT / "xla_ffi/ascend/cann.h").read_text()
    functions = re.findall(r'Function<acl::(\w+)> \w+\{"(aclrt\w+|aclInit|aclGetRecent\w+)"', table)
    assert len(functions) == 16
    source = tmp_path / "abi.cc"
    source.write_text(SOURCE + "".join(f"SAME_FUNCTION({a}, {b})\n" for a, b in functions))
    check(
        "c++", "-std=c++17", "-fsyntax-only", f"-I{tmp_path / headers}", f"-I{ROOT}/xla_ffi", source
    )
