add_library(cpu STATIC dispatch.cc launch.cc pages.cc split.cc)
target_link_libraries(cpu PUBLIC common)

function(add_cpu_kernels isa)
  add_library(cpu_${isa} OBJECT forward.cc backward.cc backward_wide.cc narrow.cc kernels.cc)
  target_link_libraries(cpu_${isa} PRIVATE common)
  target_compile_definitions(cpu_${isa} PRIVATE DEEPNORM_ISA=${isa} DEEPNORM_ISA_NAME="${isa}")
  target_compile_options(cpu_${isa} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  # Clang's `flatten` inlines one level only, and Zig keeps the frame pointer unless it is told.
  target_compile_options(cpu_${isa} PRIVATE
    "$<$<CXX_COMPILER_ID:Clang,AppleClang>:-fomit-frame-pointer;-mllvm;-inline-threshold=5000>")
  target_sources(cpu PRIVATE $<TARGET_OBJECTS:cpu_${isa}>)
endfunction()

add_cpu_kernels(baseline)
# Ask the compiler, not the host: a Mac may build for the other architecture.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGETS_X86_64)
if(TARGETS_X86_64)
  add_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
  target_compile_definitions(cpu PRIVATE DEEPNORM_HAS_AVX2)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavx512bf16 COMPILES_AVX512)
  if(COMPILES_AVX512)  # Only newer processors round to bfloat16 in one instruction.
    add_cpu_kernels(avx512 -mavx512bw -mavx512dq -mavx512vl)
    add_cpu_kernels(avx512_bf16 -mavx512bf16 -mavx512bw -mavx512dq -mavx512vl)
    target_compile_definitions(cpu PRIVATE DEEPNORM_HAS_AVX512)
  endif()
endif()

add_library(cpu_handlers STATIC handlers.cc)
target_link_libraries(cpu_handlers PUBLIC buffers cpu)
