# Compiles and links with Zig alone. build_backend.py sets these two variables.
find_program(zig zig PATHS "$ENV{JAX_DEEPNORM_ZIG_DIRECTORY}" NO_DEFAULT_PATH NO_CACHE REQUIRED)
set(target "$ENV{JAX_DEEPNORM_ZIG_TARGET}")

set(CMAKE_CXX_COMPILER "${zig}" c++ -target ${target})
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "\"${zig}\" ar qcs <TARGET> <OBJECTS>")
set(CMAKE_STRIP "" CACHE FILEPATH "")

# Zig compiles its C++ library, for a minute or more, for each mix of these flags that it links with.
# So CMake's own trial programs get the same ones as the module.
set(CMAKE_CXX_FLAGS_INIT "-O3 -fPIC -g0 -s")
