# SPDX-License-Identifier: BSD-2-Clause
"""mpi4py traffic, checked by multiprocessing workers that fork from the ranks and read their buffers."""

import multiprocessing
import random
import zlib

from mpi4py import MPI

SIZES = (1, 5000, 300_000, 4 << 20)

world = MPI.COMM_WORLD
left = (world.rank - 1) % world.size
right = (world.rank + 1) % world.size

# Workers find these in the memory that they inherit; only names and checksums cross their pipes.
buffers: dict[str, bytearray] = {}


def pattern(size: int, rank: int, turn: int) -> bytes:
    block = random.Random(f"{size} {rank} {turn}").randbytes(min(size, 4093))
    return (block * (size // len(block) + 1))[:size]


def checksum_and_overwrite(name: str) -> int:
    checksum = zlib.crc32(buffers[name])
    buffers[name][:] = bytes(len(buffers[name]))
    return checksum


def exchange(size: int) -> None:
    """Send twice from one buffer; between the two, fork workers that must still see the first."""
    out = buffers["out"] = bytearray(pattern(size, world.rank, 0))
    into = buffers["in"] = bytearray(size)
    world.Sendrecv(out, right, recvbuf=into, source=left)
    assert into == pattern(size, left, 0)

    with multiprocessing.get_context("fork").Pool(1) as pool:
        out[:] = pattern(size, world.rank, 1)
        send = world.Isend(out, right, tag=1)
        status = MPI.Status()
        world.Probe(MPI.ANY_SOURCE, 1, status)
        assert (status.source, status.count) == (left, size)
        world.Recv(into, left, 1)
        send.Wait()
        seen = pool.map_async(checksum_and_overwrite, ["out", "in"]).get(timeout=120)

    assert seen == [zlib.crc32(pattern(size, rank, 0)) for rank in (world.rank, left)]
    assert out == pattern(size, world.rank, 1)
    assert into == pattern(size, left, 1)

    world.Bcast(out, root=0)
    assert out == pattern(size, 0, 1)
    assert world.allgather(seen[0]) == [zlib.crc32(pattern(size, rank, 0)) for rank in range(world.size)]


def cancel_after_fork() -> None:
    buffers["in"] = bytearray(b"untouched")
    receive = world.Irecv(buffers["in"], left, tag=2)
    worker = multiprocessing.get_context("fork").Process(target=checksum_and_overwrite, args=("in",))
    worker.start()
    worker.join()
    assert worker.exitcode == 0

    status = MPI.Status()
    receive.Cancel()
    receive.Wait(status)
    assert status.Is_cancelled()
    world.Barrier()
    assert world.sendrecv(world.rank, right, sendtag=2, source=left, recvtag=2) == left
    assert buffers["in"] == b"untouched"


def main() -> None:
    for size in SIZES:
        exchange(size)
    cancel_after_fork()
    assert world.allreduce(1) == world.size
    if world.rank == 0:
        print(f"all {world.size} ranks passed")


if __name__ == "__main__":
    main()
