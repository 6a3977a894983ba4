#include "emulator/hccl/sockets.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <random>

#include "base/task_thread.h"

namespace emulator {
namespace {

// A stopped process must not hold up the sender for good.
constexpr timeval kLongestSend{20, 0};

sockaddr_un name_of(const std::string& address) {
  sockaddr_un name{AF_UNIX, {}};
  ("jax_aclnn_emulator." + address).copy(name.sun_path + 1, sizeof name.sun_path - 1);
  return name;
}

// Such a socket has no permissions.
bool is_same_user(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

template <class Call, class Byte>
bool transfer(Call call, int socket, Byte* bytes, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = call(socket, bytes + done, size - done, MSG_NOSIGNAL);
    if (count > 0) {
      done += count;
    } else if (count == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

// It never waits for the receiver, which may need a lock that is held while sending.
void read_messages(int socket, Receiver receive) {
  static auto& inbox = *new jax_aclnn::TaskThread;
  for (size_t size; transfer(recv, socket, reinterpret_cast<char*>(&size), sizeof size);) {
    std::string message(size, '\0');
    if (!transfer(recv, socket, message.data(), size)) break;
    inbox.Post([receive, message = std::move(message)] { receive(message); });
  }
  close(socket);
}

void accept_senders(int listener, Receiver receive) {
  while (true) {
    const int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (socket < 0 && errno != EINTR && errno != ECONNABORTED) return;
    if (socket < 0) continue;
    is_same_user(socket) ? std::thread(read_messages, socket, receive).detach()
                         : void(close(socket));
  }
}

}  // namespace

const std::string& own_address() {
  static const auto& address =
      *new std::string(std::to_string(getpid()) + '.' + std::to_string(std::random_device()()));
  return address;
}

// If it fails, only other processes notice: they cannot reach this one.
void start_listening(Receiver receive) {
  static std::once_flag once;
  std::call_once(once, [&] {
    const sockaddr_un name = name_of(own_address());
    const int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(listener, reinterpret_cast<const sockaddr*>(&name), sizeof name) != 0) return;
    listen(listener, SOMAXCONN);
    std::thread(accept_senders, listener, receive).detach();
  });
}

bool send_message(const std::string& address, const std::string& message) {
  static auto& sockets = *new std::map<std::string, int>;
  const auto [entry, is_new] = sockets.try_emplace(address);
  int& peer = entry->second;
  bool is_open = true;
  if (is_new) {
    const sockaddr_un name = name_of(address);
    peer = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    setsockopt(peer, SOL_SOCKET, SO_SNDTIMEO, &kLongestSend, sizeof kLongestSend);
    is_open = connect(peer, reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0 &&
              is_same_user(peer);
  }
  const size_t size = message.size();
  if (is_open && transfer(send, peer, reinterpret_cast<const char*>(&size), sizeof size) &&
      transfer(send, peer, message.data(), size)) {
    return true;
  }
  if (peer >= 0) close(peer);
  peer = -1;
  return false;
}

}  // namespace emulator
