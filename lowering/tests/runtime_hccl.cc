// HCCL's loader, and our declarations against the emulator.
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <thread>

#include "cann/error.h"
#include "cann/hccl.h"
#include "emulator/control.h"
#include "tests/check.h"

using namespace jax_aclnn;
namespace fs = std::filesystem;

namespace {

template <typename Action>
Error Failure(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  Fail(__FILE__, __LINE__, "nothing was thrown");
}

// Rank 0 and rank 1 sum their numbers, and then swap the two that they began with.
void RunRank(const acl::Api& api, Hccl& library, int rank, const hccl::RootInfo& root) {
  acl::Stream stream;
  void* memory;
  JAX_ACLNN_CALL(api, aclrtSetDevice, rank);
  hccl::Communicator communicator;
  JAX_ACLNN_CALL_HCCL(library, HcclCommInitRootInfo, 2, &root, rank, &communicator);
  JAX_ACLNN_CALL(api, aclrtCreateStreamWithConfig, &stream, 0, 0);
  JAX_ACLNN_CALL(api, aclrtMalloc, &memory, 3 * sizeof(float), 0);
  float* const device = static_cast<float*>(memory);
  std::vector<float> host = {rank ? 0.5f : 4.f, 0, 0};
  jax_aclnn_emulator_write(device, host.data(), sizeof(float));
  const int type = *hccl::TypeOf(acl::kFloat);
  const uint32_t peer = 1 - rank;
  hccl::Transfer swap[] = {{hccl::kSend, device, 1, type, peer},
                           {hccl::kReceive, device + 2, 1, type, peer}};
  JAX_ACLNN_CALL_HCCL(library, HcclAllReduce, device, device + 1, 1, type, hccl::kSum, communicator,
                      stream);
  JAX_ACLNN_CALL_HCCL(library, HcclBatchSendRecv, swap, 2, communicator, stream);
  JAX_ACLNN_CALL(api, aclrtSynchronizeStream, stream);
  jax_aclnn_emulator_read(host.data(), device, 3 * sizeof(float));
  CHECK_EQ(host[1], 4.5f);
  CHECK_EQ(host[2], rank ? 4.f : 0.5f);
  JAX_ACLNN_CALL_HCCL(library, aclrtStreamAbort, stream);
  JAX_ACLNN_CALL_HCCL(library, HcclCommDestroy, communicator);
  JAX_ACLNN_CALL(api, aclrtFree, memory);
  JAX_ACLNN_CALL(api, aclrtDestroyStream, stream);
}

}  // namespace

TEST(TwoRanksSumAndSwapThroughTheLoadedHccl) {
  jax_aclnn_emulator_set_device_count(2);
  const Loader loader(true);
  Hccl library(loader);
  CHECK(!library.is_loaded());
  JAX_ACLNN_CALL(loader.api(), aclInit, nullptr);
  JAX_ACLNN_CALL(loader.api(), aclrtSetDevice, 0);
  hccl::RootInfo root;
  JAX_ACLNN_CALL_HCCL(library, HcclGetRootInfo, &root);
  const Error error =
      Failure([&] { JAX_ACLNN_CALL_HCCL(library, HcclCommInitRootInfo, 2, &root, 2, nullptr); });
  CHECK_EQ(error.problem, "HcclCommInitRootInfo returned HCCL_E_PARA (1)");
  CHECK_CONTAINS(error.cann_message, "less than nRanks");
  std::thread other([&] { RunRank(loader.api(), library, 1, root); });
  RunRank(loader.api(), library, 0, root);
  other.join();
  CHECK(!hccl::TypeOf(acl::kBool));
}

TEST(AnAbsentOrBrokenHcclIsNamedAndFoundOnceInstalled) {
  const fs::path root = fs::current_path() / ("cann_without_hccl_" + std::to_string(getpid()));
  const fs::path path = root / "lib64/libhccl.so";
  fs::create_directories(root / "lib64");
  fs::create_directories(root / "devlib");
  for (const char* name : {"libacl_rt.so", "libnnopbase.so"}) {
    fs::create_symlink(fs::absolute(EmulatorLibrary()), root / "lib64" / name);
  }
  setenv("ASCEND_HOME_PATH", root.c_str(), 1);
  const Loader loader(false);
  Hccl library(loader);
  const auto problem = [&] { return Failure([&] { library.api(); }).problem; };
  CHECK_CONTAINS(problem(), "HCCL was not found", path.string());
  std::ofstream(path) << "no library";
  CHECK_CONTAINS(problem(), path.string(), "could not be loaded");
  fs::rename(path, root / "devlib/libhccl.so");
  fs::create_symlink(root / "devlib/libhccl.so", path);
  CHECK_CONTAINS(problem(), "link-time stubs");
  fs::remove(path);
  fs::create_symlink(UNRELATED_PATH, path);
  CHECK_CONTAINS(problem(), "has no function HcclGetRootInfo");
  CHECK(!library.is_loaded());
  fs::remove_all(root);

  const fs::path complete = root.string() + "_complete";
  fs::create_directories(complete / "lib64");
  for (const char* name : {"libacl_rt.so", "libnnopbase.so"}) {
    fs::create_symlink(fs::absolute(EmulatorLibrary()), complete / "lib64" / name);
  }
  setenv("ASCEND_HOME_PATH", complete.c_str(), 1);
  const Loader second(false);
  Hccl late(second);
  CHECK_CONTAINS(Failure([&] { late.api(); }).fix, "Install CANN's HCCL");
  fs::create_symlink(fs::absolute(EmulatorLibrary()), complete / "lib64/libhccl.so");
  CHECK(late.api().HcclAllReduce && late.is_loaded());
  fs::remove_all(complete);
}
