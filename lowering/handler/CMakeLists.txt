add_library(jax_aclnn_handler SHARED
  call.cc
  chip.cc
  descriptors.cc
  determinism.cc
  explain.cc
  exports.cc
  ffi.cc
  host_call.cc
  launch.cc
  loader.cc
  parameters.cc
  pool.cc
  runtime.cc
  search.cc
  stream_call.cc
  text.cc
  trace.cc)
target_include_directories(jax_aclnn_handler PUBLIC "${PROJECT_SOURCE_DIR}")
target_include_directories(jax_aclnn_handler SYSTEM PUBLIC "${XLA_INCLUDE_DIR}")
target_link_libraries(jax_aclnn_handler PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# Hidden visibility alone would still export the standard library's template instances.
target_link_options(jax_aclnn_handler PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
