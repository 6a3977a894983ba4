# As vendor_headers.cmake, for HCCL.
set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated")

set(header "${PROJECT_SOURCE_DIR}/emulator/hccl/hccl.h")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${header}")
file(READ "${header}" text)
string(REGEX REPLACE "(#[^\n]*|//[^\n]*)" "" text "${text}")
string(REPLACE "extern \"C\"" "inline namespace functions" text "${text}")
file(CONFIGURE OUTPUT "${generated}/emulator_hccl_declarations.inc" CONTENT "${text}")

string(REGEX MATCHALL "HCCL_[A-Z0-9_]+ =" constants "${text}")
list(TRANSFORM constants REPLACE "(.*) =" "EMULATOR_CONSTANT(\\1)\n")
string(REGEX MATCHALL " Hccl[A-Za-z]+\\(" functions "${text}")
list(TRANSFORM functions REPLACE "^ (.*)\\(" "EMULATOR_FUNCTION(\\1)\n")
if(NOT constants OR NOT functions)
  message(FATAL_ERROR "Found no declarations to check in ${header}")
endif()
string(CONCAT checks ${constants} ${functions})
file(CONFIGURE OUTPUT "${generated}/emulator_hccl_checks.inc" CONTENT "${checks}")

add_library(vendor_hccl_headers OBJECT vendor_hccl_headers.cc)
target_include_directories(vendor_hccl_headers PRIVATE "${PROJECT_SOURCE_DIR}" "${generated}")
target_include_directories(vendor_hccl_headers SYSTEM PRIVATE "${TORCH_NPU_INCLUDE_DIR}")
