// SPDX-License-Identifier: BSD-2-Clause
// A ping-pong of two MPI ranks for callgrind, on the ConnectX model. Usage: mpi_ping_pong FOLDER ROUNDS
//
// Only one rank runs at a time, and the NIC works between their turns. So each MPI_Wait finds its message
// there, and the only polls are those that the MPI would make with a network that took no time.

// Linters see this file on machines without MPI.
#if __has_include(<mpi.h>) && __has_include(<valgrind/callgrind.h>)

#include <fcntl.h>
#include <mpi.h>
#include <sys/stat.h>
#include <valgrind/callgrind.h>

#include <array>
#include <string>

#include "fabtests/benchmarks/stopped_clock.hpp"
#include "test/mlx5/lockstep.hpp"

namespace {

using Message = std::array<int, 16>;

void require(bool condition, const char* complaint) {
  if (condition) return;
  std::fprintf(stderr, "mpi_ping_pong: %s\n", complaint);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

// Each rank waits for its turn on a FIFO of its own.
class Turns {
 public:
  Turns(const std::string& folder, int rank)
      : own_(open_fifo(folder, rank)), peer_(open_fifo(folder, 1 - rank)) {}

  void pass() const {
    nic_.step();
    require(write(peer_, "", 1) == 1, "passing the turn failed");
  }

  void await() const {
    char turn = 0;
    require(read(own_, &turn, 1) == 1, "waiting for the turn failed");
  }

 private:
  static int open_fifo(const std::string& folder, int rank) {
    const std::string path = folder + "/turn-" + std::to_string(rank);
    mkfifo(path.c_str(), 0600);
    return open(path.c_str(), O_RDWR | O_CLOEXEC);
  }

  connectx::Lockstep nic_;
  int own_;
  int peer_;
};

// Without `turns`, both ranks and the NIC run freely.
void play(int rank, int rounds, const Turns* turns) {
  for (int round = 0; round < rounds; ++round) {
    Message sent;
    Message received{};
    sent.fill(round + 1);
    MPI_Request arrival = MPI_REQUEST_NULL;
    MPI_Irecv(received.data(), received.size(), MPI_INT, 1 - rank, 0, MPI_COMM_WORLD, &arrival);
    if (rank == 0) MPI_Send(sent.data(), sent.size(), MPI_INT, 1, 0, MPI_COMM_WORLD);
    if (turns != nullptr) {
      turns->pass();
      turns->await();
    }
    MPI_Wait(&arrival, MPI_STATUS_IGNORE);
    require(received == sent, "a message arrived with the wrong data");
    if (rank == 1) MPI_Send(received.data(), received.size(), MPI_INT, 0, 0, MPI_COMM_WORLD);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  require(argc == 3, "usage: mpi_ping_pong FOLDER ROUNDS");
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const int rounds = std::stoi(argv[2]);

  // The ranks connect, and then let the providers' last connection events pass.
  for (int i = 0; i < 8; ++i) {
    play(rank, 1, nullptr);
    usleep(25'000);
  }
  {
    const Turns turns(argv[1], rank);
    const fabtests::bench::StoppedClock clock;
    // Rank 1 goes first, to post its receive.
    if (rank == 0) turns.await();
    CALLGRIND_START_INSTRUMENTATION;
    play(rank, rounds, &turns);
    CALLGRIND_TOGGLE_COLLECT;
    play(rank, rounds, &turns);
    CALLGRIND_TOGGLE_COLLECT;
    CALLGRIND_DUMP_STATS;
    CALLGRIND_STOP_INSTRUMENTATION;
    if (rank == 1) turns.pass();
  }
  return MPI_Finalize();
} catch (const std::exception& error) {
  require(false, error.what());
}

#endif
