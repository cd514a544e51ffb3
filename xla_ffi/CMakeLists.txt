option(JAX_DEEPNORM_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_library(common INTERFACE)
target_include_directories(common INTERFACE .)
target_compile_features(common INTERFACE cxx_std_17)
target_compile_options(common INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${JAX_DEEPNORM_WERROR}>:-Werror>>")

# Only this, and the handlers that link to it, know of XLA.
add_library(buffers STATIC common/buffers.cc)
target_include_directories(buffers SYSTEM PUBLIC "${XLA_FFI_INCLUDE_DIR}")
target_link_libraries(buffers PUBLIC common)

add_subdirectory(cpu)
add_subdirectory(ascend)
