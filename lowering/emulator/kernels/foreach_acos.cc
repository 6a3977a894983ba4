#include "emulator/kernel.h"

using namespace emulator;

ACLNN_KERNEL(aclnnForeachAcos, const aclTensorList* x, const aclTensorList* out) {
  return ACLNN_PLAN([&](Plan& plan) { foreach_unary(plan, x, out, std::acos); });
}
