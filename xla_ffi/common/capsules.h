// What every extension module offers to jax_deepnorm/_ffi/modules.py.
#pragma once

#include <pybind11/pybind11.h>

#include "common/buffers.h"

namespace deepnorm {

// Maps each target to what jax.ffi.register_ffi_target takes.
inline pybind11::dict Capsules(const Handlers& handlers) {
  pybind11::dict capsules;
  for (const Handler& handler : handlers) {
    capsules[handler.operation] = pybind11::capsule(reinterpret_cast<void*>(handler.function));
  }
  return capsules;
}

inline pybind11::tuple FfiVersion() {
  return pybind11::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}

}  // namespace deepnorm
