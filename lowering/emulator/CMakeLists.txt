cmake_minimum_required(VERSION 3.18)
project(jax_aclnn_emulator LANGUAGES CXX)

find_package(Threads REQUIRED)
file(GLOB emulator_sources CONFIGURE_DEPENDS *.cc generated/*.cc hccl/*.cc kit/*.cc kernels/*.cc)

add_library(jax_aclnn_emulator SHARED ${emulator_sources})
target_compile_features(jax_aclnn_emulator PUBLIC cxx_std_17)
target_include_directories(jax_aclnn_emulator PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}/..")
target_link_libraries(jax_aclnn_emulator PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# The kernels round after each float32 operation, on every host.
target_compile_options(jax_aclnn_emulator PRIVATE -ffp-contract=off)
# Their integers wrap, as a chip's do. So do those of a custom package.
target_compile_options(jax_aclnn_emulator PUBLIC -fwrapv)
# Users compile this at install, and most of each file's cost is the standard headers.
target_precompile_headers(jax_aclnn_emulator PRIVATE kernel.h <deque> <map> <memory> <mutex>)
set_target_properties(jax_aclnn_emulator PROPERTIES
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
