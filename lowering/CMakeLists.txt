cmake_minimum_required(VERSION 3.18)
project(jax_aclnn LANGUAGES NONE)

option(JAX_ACLNN_TESTS "Build the native tests" OFF)
option(JAX_ACLNN_WERROR "Treat compiler warnings as errors" OFF)
set(JAX_ACLNN_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined")
set(XLA_INCLUDE_DIR "" CACHE PATH "Directory holding xla/ffi/api; by default, jaxlib's")
set(TORCH_NPU_INCLUDE_DIR "" CACHE PATH "torch_npu/include, to check prototypes against ACL's")

# The jnp lowering needs no native code, so a machine that cannot build it still gets a wheel.
macro(skip_native_libraries reason)
  if(JAX_ACLNN_TESTS)
    message(FATAL_ERROR "The native tests cannot be built: ${reason}.")
  endif()
  message(WARNING "Building jax_aclnn without its native libraries: ${reason}. "
                  "The npu platform and the \"ascend\" and \"emulator\" backends will be unavailable.")
  return()
endmacro()

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|aarch64)$")
  skip_native_libraries("CANN exists only for Linux on x86-64 and AArch64")
endif()
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  skip_native_libraries("no working C++ compiler was found")
endif()
enable_language(CXX)

if(NOT XLA_INCLUDE_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib_directory OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(XLA_INCLUDE_DIR "${jaxlib_directory}/include")
endif()
if(NOT EXISTS "${XLA_INCLUDE_DIR}/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "XLA's FFI headers were not found. Install jaxlib==0.8.1 for the Python that "
                      "runs the build, or pass -DXLA_INCLUDE_DIR=<jaxlib>/include.")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The handler looks for the emulator beside itself.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

add_compile_options(-Wall -Wextra)
if(JAX_ACLNN_WERROR)
  add_compile_options(-Werror)
endif()
if(JAX_ACLNN_SANITIZE)
  add_compile_options(-fsanitize=${JAX_ACLNN_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${JAX_ACLNN_SANITIZE})
endif()
find_package(Threads REQUIRED)

# Each of these folders uses only those before it, and the headers in base/.
include_directories("${PROJECT_SOURCE_DIR}")
file(GLOB runtime_sources CONFIGURE_DEPENDS cann/*.cc runtime/*.cc)
add_library(jax_aclnn_runtime STATIC ${runtime_sources})
target_link_libraries(jax_aclnn_runtime PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# The FFI handler and the PJRT plugin are one library, so that they share streams, memory and traces.
file(GLOB entry_sources CONFIGURE_DEPENDS executor/*.cc ffi/*.cc pjrt/*.cc)
add_library(jax_aclnn_handler SHARED ${entry_sources})
target_include_directories(jax_aclnn_handler SYSTEM PUBLIC "${XLA_INCLUDE_DIR}")
target_link_libraries(jax_aclnn_handler PRIVATE jax_aclnn_runtime)
# Hidden visibility alone would still export the standard library's template instances.
target_link_options(jax_aclnn_handler PRIVATE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/ffi/exports.map")
# Much of each file's cost is the standard headers.
target_precompile_headers(jax_aclnn_runtime PUBLIC <algorithm> <chrono> <condition_variable> <deque>
  <functional> <map> <memory> <mutex> <optional> <shared_mutex> <string> <thread> <unordered_map>
  <variant> <vector>)

add_subdirectory(emulator)
# Beside the Python package, so that a checkout on the path does not hide them.
install(TARGETS jax_aclnn_handler jax_aclnn_emulator LIBRARY DESTINATION jax_aclnn_native)

if(JAX_ACLNN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
