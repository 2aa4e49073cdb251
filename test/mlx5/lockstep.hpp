// SPDX-License-Identifier: BSD-2-Clause
// Lets a benchmark decide when the model's NIC works, so that its counts do not depend on the host's load.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "test/mlx5/protocol.hpp"

namespace connectx {

inline constexpr char lockstep_socket[] = "lockstep";

// What the NIC has seen since its previous step.
struct Activity {
  // Writes to a BlueFlame register. A register has two halves, so a third write between two steps is missed.
  uint64_t doorbells = 0;
  // Send queue entries that asked for a completion.
  uint64_t signalled = 0;
  // These have a bit for each of the first 64 CQs: those that the program has read, and those that it has
  // yet to.
  uint64_t read_cqs = 0;
  uint64_t waiting_cqs = 0;
};

// While one of these lives, the NIC works only in step() and in system calls on the device.
class Lockstep {
 public:
  static bool is_possible() { return std::getenv(folder_variable) != nullptr; }

  Lockstep() : socket_(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)) {
    sockaddr_un address{AF_UNIX};
    std::snprintf(address.sun_path, sizeof address.sun_path, "%s/%s", std::getenv(folder_variable),
                  lockstep_socket);
    expect(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
    step();
  }
  Lockstep(const Lockstep&) = delete;
  Lockstep& operator=(const Lockstep&) = delete;
  ~Lockstep() { close(socket_); }

  // Returns when the NIC has done all that it was given.
  Activity step() const {
    Activity activity;
    expect(send(socket_, "", 1, MSG_NOSIGNAL) == 1 &&
           TEMP_FAILURE_RETRY(recv(socket_, &activity, sizeof activity, 0)) == sizeof activity);
    return activity;
  }

 private:
  static void expect(bool succeeded) {
    if (!succeeded) throw std::system_error(errno, std::generic_category(), "stepping the ConnectX model");
  }

  int socket_;
};

}  // namespace connectx
