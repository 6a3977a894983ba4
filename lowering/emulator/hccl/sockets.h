// Messages between the emulators of one user on one machine, over Unix sockets with no file.
#pragma once

#include <functional>
#include <string>

namespace emulator {

using Receiver = std::function<void(const std::string& message)>;

// This process's address, which starts with its pid.
const std::string& own_address();
// From the first call on, one thread hands `receive` each message, in the order of each sender's.
void start_listening(Receiver receive);
// False if that process is gone or takes nothing. Only one thread may send at a time.
bool send_message(const std::string& address, const std::string& message);

}  // namespace emulator
