cmake_minimum_required(VERSION 3.24)
project(jax_deepnorm LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "Visual Studio's compiler cannot build the kernels, so take the compiler or "
    "toolchain file out of CMAKE_ARGS and pip's -C options, and pip will fetch one that can.")
endif()

option(JAX_DEEPNORM_CUDA "Also build the CUDA kernels" OFF)

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "Python's headers are missing. Install python3-dev or python3-devel.")
endif()
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)  # Otherwise pybind11 spends time on trying it.
find_package(pybind11 CONFIG REQUIRED)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -X utf8 -c "import jaxlib; print(jaxlib.__path__[0] + '/include')"
  ENCODING UTF8
  OUTPUT_VARIABLE XLA_FFI_INCLUDE_DIR
  OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
cmake_path(SET XLA_FFI_INCLUDE_DIR "${XLA_FFI_INCLUDE_DIR}")

if(APPLE AND DEFINED ENV{JAX_DEEPNORM_ZIG_TARGET})
  set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)  # Zig crashes on -bundle. Python loads either.
endif()

add_subdirectory(xla_ffi)

# The extensions are top-level modules, so that they are still found when a source checkout in the
# working directory shadows the installed package.
pybind11_add_module(_jax_deepnorm_native NO_EXTRAS xla_ffi/module.cc)
target_link_libraries(_jax_deepnorm_native PRIVATE cpu_handlers ascend
  $<TARGET_NAME_IF_EXISTS:ascend_handlers>)
install(TARGETS _jax_deepnorm_native LIBRARY DESTINATION .)

if(JAX_DEEPNORM_CUDA)
  add_subdirectory(xla_ffi/cuda)
endif()
