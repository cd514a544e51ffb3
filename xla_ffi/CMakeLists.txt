option(JAX_DEEPNORM_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# A user's CXXFLAGS may ask for fast math. That breaks our sums and our checks for NaN, and linking
# with it turns subnormals off for the whole process. Later flags win, and -O3 undoes -Ofast.
add_library(common INTERFACE)
target_compile_options(common INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math>")
target_link_options(common INTERFACE -O3 -fno-fast-math -fno-unsafe-math-optimizations)
if("${CMAKE_CXX_FLAGS} ${CMAKE_MODULE_LINKER_FLAGS}" MATCHES "-mdaz-ftz")  # Older compilers lack it.
  target_link_options(common INTERFACE -mno-daz-ftz)
endif()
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
