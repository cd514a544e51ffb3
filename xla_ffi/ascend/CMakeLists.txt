add_library(ascend STATIC cann.cc device.cc launch.cc limits.cc statistics.cc)
target_link_libraries(ascend PUBLIC cpu ${CMAKE_DL_LIBS})

add_library(ascend_handlers STATIC handlers.cc)
target_link_libraries(ascend_handlers PUBLIC buffers ascend)
