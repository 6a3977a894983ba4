# Compiles vendor_headers.cc, which fails to build if we disagree with ACL's headers. What it
# includes from the build directory is derived here, so that a new declaration is checked too.
set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated")

# The header that has the descriptor functions' types also needs PyTorch, so take only those.
file(READ "${TORCH_NPU_INCLUDE_DIR}/third_party/op-plugin/op_plugin/utils/op_api_common_base.h" text)
string(REGEX MATCHALL "typedef [A-Za-z*]+ \\(\\*_acl(Create|Destroy)[^;]*" typedefs "${text}")
file(CONFIGURE OUTPUT "${generated}/descriptor_types.inc" CONTENT "struct aclFloatArray;${typedefs};")

# The emulator's declarations, made fit to sit in a namespace beside the real ones.
set(header "${PROJECT_SOURCE_DIR}/emulator/acl.h")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${header}")
file(READ "${header}" text)
string(REGEX REPLACE "(#[^\n]*|//[^\n]*|struct acl[A-Za-z]+;)" "" text "${text}")
string(REPLACE "extern \"C\"" "inline namespace functions" text "${text}")
string(REPLACE "ACL_" "EMULATED_ACL_" renamed "${text}")  # Some of ACL's constants are macros.
file(CONFIGURE OUTPUT "${generated}/emulator_declarations.inc" CONTENT "${renamed}")

string(REGEX MATCHALL "ACL_[A-Z0-9_]+ =" constants "${text}")
list(TRANSFORM constants REPLACE "(.*) =" "EMULATOR_CONSTANT(\\1)\n")
string(REGEX MATCHALL " acl[A-Za-z]+\\(" functions "${text}")
# The wheel declares neither aclnn's own functions nor its executors'.
list(FILTER functions EXCLUDE REGEX "aclnn|Executor")
list(TRANSFORM functions REPLACE "^ (acl(Create|Destroy).*)\\(" "EMULATOR_DESCRIPTOR(\\1)\n")
list(TRANSFORM functions REPLACE "^ (.*)\\(" "EMULATOR_FUNCTION(\\1)\n")
if(NOT constants OR NOT functions)
  message(FATAL_ERROR "Found no declarations to check in ${header}")
endif()
string(CONCAT checks ${constants} ${functions})
file(CONFIGURE OUTPUT "${generated}/emulator_checks.inc" CONTENT "${checks}")

add_library(vendor_headers OBJECT vendor_headers.cc)
target_include_directories(vendor_headers PRIVATE "${PROJECT_SOURCE_DIR}" "${generated}")
target_include_directories(vendor_headers SYSTEM PRIVATE "${TORCH_NPU_INCLUDE_DIR}")
