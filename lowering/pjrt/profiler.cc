// The devices' part in jax.profiler.trace.
#include <cstdio>

#include "pjrt/client.h"
#include "pjrt/profiler_api.h"
#include "pjrt/table.h"
#include "pjrt/xspace.h"
#include "runtime/fork.h"

namespace jax_aclnn::pjrt {

struct Profiler {
  std::vector<Device*> devices;
  std::shared_ptr<Profile> profile;
  std::string xspace;
};

namespace {

// The host's profile is worth having even so.
template <typename Body>
void WarningOnce(Body body) {
  static auto& given = *new std::set<std::string>;  // XLA has one profile at a time.
  const std::unique_ptr<Status> failure(Attempt(body));
  if (!failure || !given.insert(failure->message).second) return;
  std::fprintf(stderr, "jax_aclnn: the profile lacks the NPUs' kernels. %s\n",
               failure->message.c_str());
}

void Start(Profiler_Start& call) {
  Profiler& profiler = *call.profiler;
  profiler.devices = LatestDevices();
  if (profiler.devices.empty() || IsForkedChild()) return;
  WarningOnce([&] { profiler.profile = Profile::Start(profiler.devices[0]->runtime); });
}

void Stop(Profiler& profiler) {
  const auto profile = std::exchange(profiler.profile, nullptr);
  if (!profile || IsForkedChild()) return;
  WarningOnce([&] { profile->Stop(); });
  profiler.xspace = WriteXSpace(*profile, profiler.devices);
}

void Destroy(Profiler_Destroy& call) {
  const std::unique_ptr<Profiler> profiler(call.profiler);
  if (profiler) Stop(*profiler);
}

}  // namespace

Extension_Base* ProfilerExtension() {
  static const Profiler_Api api = {
      {sizeof api, nullptr},
      Guarded(+[](Profiler_Error_Destroy& call) { delete call.error; }),
      Guarded(+[](Profiler_Error_Message& call) {
        Lend(call.error->message, call.message, call.message_size);
      }),
      Guarded(+[](Profiler_Error_GetCode& call) { call.code = call.error->code; }),
      Guarded(+[](Profiler_Create& call) { call.profiler = new Profiler; }),
      Guarded(Destroy),
      Guarded(Start),
      Guarded(+[](Profiler_Stop& call) { Stop(*call.profiler); }),
      Guarded(+[](Profiler_CollectData& call) {
        Lend(call.profiler->xspace, call.buffer, call.buffer_size_in_bytes);
      })};
  static Profiler_Extension extension{{sizeof extension, kProfiler, nullptr}, &api, 0};
  return &extension.base;
}

}  // namespace jax_aclnn::pjrt
