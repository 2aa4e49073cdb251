// SPDX-License-Identifier: BSD-2-Clause
// What the preloaded library and the model's process agree on. A device file is a Unix socket to that
// process, so that forks, exec and exit treat it as they treat any open file.
#pragma once

#include <linux/io_uring.h>

#include <cstddef>
#include <cstdint>

namespace connectx {

// Names the folder that holds the files below.
inline constexpr char folder_variable[] = "CONNECTX";
inline constexpr char verbs_socket[] = "uverbs0";
inline constexpr char cm_socket[] = "rdma_cm";
// Its first page holds the futexes on which callers wait. The other pages are UARs.
inline constexpr char registers_file[] = "registers";

inline constexpr size_t futex_count = 1024;

// The network interface. The host's own interfaces are hidden from the program.
inline constexpr char ipv4_address[] = "198.51.100.1";
inline constexpr char ipv6_address[] = "2001:db8:5::1";
inline constexpr unsigned interface_index = 4242;
inline constexpr uint8_t infiniband_gid[16] = {0xfe, 0x80, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 1};
inline constexpr uint8_t mac_address[6] = {2, 0, 0, 0, 0, 1};

enum class Link { ipoib, infiniband, roce };

// Some steps of a system call can only be taken in the calling process. The model asks for one, and the
// caller then makes the same call again, with the answer.
enum class Step : uint32_t {
  none,
  // Create a pipe. The answer is its reading end.
  open_pipe,
  // Create an io_uring, whose buffer table will pin this process's pages. The answer is its descriptor.
  open_ring,
  // Check a range, and pin it if there is a ring. The answer is zero if it is pinned, -EFAULT if a kernel
  // would refuse it, and otherwise the reason why it is not pinned.
  pin,
};

struct Reply {
  int error;
  Step step;
  // The connection manager's file is readable while it holds a byte. This asks the caller to take it out.
  bool take_byte;
  // For Step::pin. `ring` is a descriptor of the model's process, or -1.
  bool writable;
  int ring;
  uint32_t slot;
  uint64_t address;
  uint64_t length;
};

// The model writes `reply` and then `done` into the caller's memory.
struct Result {
  Reply reply;
  uint32_t done;
};

struct Request {
  // Tells apart the programs that one process runs before and after an exec.
  uint64_t image;
  uint64_t result;
  uint32_t futex;
  // The argument of ioctl or write.
  uint64_t data;
  uint64_t size;
  // The caller's RLIMIT_MEMLOCK.
  uint64_t locked_limit;
  Step answered;
  int answer;
  io_uring_params ring;
};

}  // namespace connectx
