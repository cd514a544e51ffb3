# An export for an NPU needs only the limits, so every system has those.
add_library(ascend STATIC limits.cc)
target_link_libraries(ascend PUBLIC cpu)
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  return()
endif()

target_sources(ascend PRIVATE cann.cc device.cc launch.cc statistics.cc)
target_link_libraries(ascend PUBLIC ${CMAKE_DL_LIBS})

add_library(ascend_handlers STATIC handlers.cc)
target_link_libraries(ascend_handlers PUBLIC buffers ascend)
target_compile_definitions(ascend_handlers INTERFACE DEEPNORM_HAS_CANN_BINDING)
