# Kernels that exist only for these tests, as a custom operator package.
set(package "${CMAKE_CURRENT_BINARY_DIR}/package")
add_library(cust_opapi SHARED test_kernels.cc)
target_link_libraries(cust_opapi PUBLIC jax_aclnn_emulator)
set_target_properties(cust_opapi PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}/op_api/lib")

file(GLOB suites CONFIGURE_DEPENDS handler_*.cc)
add_executable(handler_tests check.cc harness.cc ${suites})
target_link_libraries(handler_tests PRIVATE jax_aclnn_handler cust_opapi Threads::Threads)
target_compile_definitions(handler_tests PRIVATE EMULATOR_PATH="$<TARGET_FILE:jax_aclnn_emulator>")
target_precompile_headers(handler_tests PRIVATE harness.h)

# The runtime alone, without XLA's headers. It looks for the emulator beside the executable.
add_executable(runtime_tests check.cc runtime_hccl.cc runtime_launches.cc)
target_link_libraries(runtime_tests PRIVATE jax_aclnn_runtime cust_opapi)
add_library(unrelated_library SHARED unrelated_library.cc)
add_dependencies(runtime_tests unrelated_library)
target_compile_definitions(runtime_tests PRIVATE UNRELATED_PATH="$<TARGET_FILE:unrelated_library>")
set_target_properties(runtime_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

# One process for each TEST, since CANN and the handler are initialised once in a process.
function(add_tests executable)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  foreach(suite IN LISTS ARGN)
    file(STRINGS "${suite}" tests REGEX "^TEST\\(")
    list(TRANSFORM tests REPLACE "^TEST\\(([A-Za-z0-9]+)\\).*" "\\1")
    foreach(test IN LISTS tests)
      add_test(NAME ${test} COMMAND ${executable} ${test})
      set_tests_properties(${test} PROPERTIES ENVIRONMENT "ASCEND_CUSTOM_OPP_PATH=${package}")
    endforeach()
  endforeach()
endfunction()
add_tests(handler_tests ${suites})
add_tests(runtime_tests runtime_hccl.cc runtime_launches.cc)

add_test(NAME EachFolderIncludesOnlyThoseAboveIt
         COMMAND "${CMAKE_COMMAND}" -P "${CMAKE_CURRENT_SOURCE_DIR}/layers.cmake")

file(GLOB emulator_tests CONFIGURE_DEPENDS emulator_*.cc)
foreach(source IN LISTS emulator_tests)
  get_filename_component(test "${source}" NAME_WE)
  add_executable(${test} "${source}")
  target_link_libraries(${test} PRIVATE jax_aclnn_emulator Threads::Threads ${CMAKE_DL_LIBS})
  add_test(NAME ${test} COMMAND ${test})
endforeach()

if(TORCH_NPU_INCLUDE_DIR)
  include(vendor_headers.cmake)
  include(vendor_hccl_headers.cmake)
endif()
