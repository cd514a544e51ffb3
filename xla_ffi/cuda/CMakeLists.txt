# Machine code for sm_80 and sm_90, and PTX for anything newer.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR
    "JAX_DEEPNORM_CUDA is ON, but no working nvcc was found. "
    "Install the CUDA toolkit and put nvcc on PATH, or point CUDACXX at it.")
endif()
enable_language(CUDA)

# The runtime is linked statically and finds the driver only at its first call, so the module
# imports on a machine that has no GPU.
pybind11_add_module(_jax_deepnorm_cuda NO_EXTRAS module.cc handlers.cc forward.cu backward.cu)
set_target_properties(_jax_deepnorm_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
target_link_libraries(_jax_deepnorm_cuda PRIVATE buffers)
target_include_directories(_jax_deepnorm_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
target_compile_definitions(_jax_deepnorm_cuda PRIVATE DEEPNORM_ARCHITECTURES="${architectures}")
if(JAX_DEEPNORM_WERROR)
  # A spill, or an array left in local memory, would put an on-chip row back off chip.
  target_compile_options(_jax_deepnorm_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error>")
endif()
install(TARGETS _jax_deepnorm_cuda LIBRARY DESTINATION .)
