# With this variable, pyproject.toml has pip fetch NVIDIA's nvcc from PyPI.
if(DEFINED ENV{JAX_DEEPNORM_CUDA} AND NOT DEFINED CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import nvidia.cu13; print(nvidia.cu13.__path__[0])"
    OUTPUT_VARIABLE toolkit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(EXISTS "${toolkit}/bin/nvcc" AND EXISTS "${toolkit}/include/nv/target")
    set(CMAKE_CUDA_COMPILER "${toolkit}/bin/nvcc")
    string(APPEND CMAKE_CUDA_FLAGS_INIT " -L\"${toolkit}/lib\"")  # Some releases look in lib64.
  endif()
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR
    "JAX_DEEPNORM_CUDA is ON, but no working nvcc was found. Set the environment variable "
    "JAX_DEEPNORM_CUDA=ON to have pip fetch one, or put yours on PATH, or point CUDACXX at it. "
    "nvcc also needs GCC or clang, which pip cannot fetch.")
endif()
if(DEFINED CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
  set(chosen TRUE)
endif()
enable_language(CUDA)

# The runtime is linked statically and finds the driver only at its first call, so the module
# imports on a machine that has no GPU.
pybind11_add_module(_jax_deepnorm_cuda NO_EXTRAS
  module.cc handlers.cc device.cc forward.cu backward.cu)
set_target_properties(_jax_deepnorm_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
target_link_libraries(_jax_deepnorm_cuda PRIVATE buffers)
target_include_directories(_jax_deepnorm_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set(options --threads=0)
list(APPEND options --ftz=false --prec-div=true --prec-sqrt=true)  # Undoes a user's --use_fast_math.

if(chosen)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
else()
  # The kernels use nothing newer than sm_80. Making its PTX once, for all later cards, is quicker
  # than CMAKE_CUDA_ARCHITECTURES, which would make it for each.
  set(later sm_80 sm_90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND later sm_100 sm_120)
  endif()
  list(JOIN later " " architectures)
  set(architectures "sm_75 ${architectures} and PTX")
  list(TRANSFORM later PREPEND -gencode=arch=compute_80,code=)
  list(APPEND options -gencode=arch=compute_75,code=sm_75 ${later}
    -gencode=arch=compute_80,code=compute_80)
  set_target_properties(_jax_deepnorm_cuda PROPERTIES CUDA_ARCHITECTURES OFF)
endif()
target_compile_definitions(_jax_deepnorm_cuda PRIVATE DEEPNORM_ARCHITECTURES="${architectures}")

if(JAX_DEEPNORM_WERROR)
  # A spill, or an array left in local memory, would put an on-chip row back off chip.
  list(APPEND options --Werror=all-warnings
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
endif()
target_compile_options(_jax_deepnorm_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
install(TARGETS _jax_deepnorm_cuda LIBRARY DESTINATION .)
