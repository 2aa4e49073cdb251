// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/benchmarks/patterns.hpp"

namespace fabtests::bench {
namespace {

constexpr size_t kibibyte = 1024;

void exchange(Traffic& traffic, size_t count, size_t size) {
  traffic.exchange(count, size);
}

void inject(Traffic& traffic, size_t count, size_t size) {
  traffic.stamp(client, count, size);
  for (size_t i = 0; i < count; ++i) traffic.receive(server, traffic.slot(server, i, size));
  for (size_t i = 0; i < count; ++i) traffic.inject(traffic.slot(client, i, size));
  traffic.await(server);
  traffic.finish_sends();
  traffic.verify(server, count, size);
}

void arrive_unexpected(Traffic& traffic, size_t count, size_t size) {
  traffic.stamp(client, count, size);
  for (size_t i = 0; i < count; ++i) traffic.send(client, traffic.slot(client, i, size));
  traffic.finish_sends();
  traffic.visit(server);
  for (size_t i = 0; i < count; ++i) traffic.receive(server, traffic.slot(server, i, size));
  traffic.await(server);
  traffic.verify(server, count, size);
}

// Asks for a send completion even in a shape that would inject.
void send_with_completion(Traffic& traffic, size_t /*count*/, size_t size) {
  traffic.stamp(client, 1, size);
  traffic.receive(server, traffic.slot(server, 0, size));
  traffic.post(client, 1, [&] { return traffic.transport().send(client, traffic.slot(client, 0, size)); });
  traffic.await(server);
  traffic.await(client);
  traffic.verify(server, 1, size);
}

// One buffer takes all the messages, which come one at a time.
void multi_receive(Traffic& traffic, size_t count, size_t size) {
  FabricTransport& fabric = fabric_of(traffic);
  traffic.post(server, 0, [&] { return fabric.multi_receive(traffic.slot(server, 0, count * size)); });
  for (size_t i = 0; i < count; ++i) {
    traffic.stamp(client, 1, size);
    traffic.send(client, traffic.slot(client, 0, size));
    traffic.expect(server);
    traffic.await(server);
    traffic.finish_sends();
    traffic.verify(server, 1, size, i);
  }
}

void write_with_data(Traffic& traffic, size_t /*count*/, size_t size) {
  FabricTransport& fabric = fabric_of(traffic);
  traffic.stamp(client, 1, size);
  traffic.post(client, 1, [&] {
    return fabric.write_with_data(traffic.slot(client, 0, size), traffic.slot(server, 0, size));
  });
  traffic.expect(server);
  traffic.await(server);
  traffic.await(client);
  traffic.verify(server, 1, size);
}

template <bool (FabricTransport::*transfer)(Slice, Slice), Side source>
void access_remotely(Traffic& traffic, size_t count, size_t size) {
  FabricTransport& fabric = fabric_of(traffic);
  traffic.stamp(source, count, size);
  for (size_t i = 0; i < count; ++i) {
    traffic.post(client, 1, [&] {
      return (fabric.*transfer)(traffic.slot(client, i, size), traffic.slot(server, i, size));
    });
  }
  traffic.await(client);
  traffic.verify(other(source), count, size);
}

void fetch_add(Traffic& traffic, size_t /*count*/, size_t size) {
  FabricTransport& fabric = fabric_of(traffic);
  const Slice target = traffic.slot(server, 0, size);
  const auto& sum = *static_cast<uint64_t*>(target.data);
  auto* words = static_cast<uint64_t*>(traffic.slot(client, 0, 2 * size).data);
  const uint64_t before = sum;
  words[0] = 3;
  fabric.meter().flush_cache();
  traffic.post(client, 1, [&] { return fabric.fetch_add(&words[0], &words[1], target); });
  traffic.visit_if_needed(server);
  traffic.await(client);
  require(words[1] == before && sum == before + words[0], "an atomic gave the wrong result");
}

void register_and_close(Traffic& traffic, size_t /*count*/, size_t size) {
  fid_domain* domain = fabric_of(traffic).domain().get();
  void* start = traffic.slot(client, 0, size).data;
  const int result = traffic.transport().meter().count([&] {
    fid_mr* mr = nullptr;
    const int error = fi_mr_reg(domain, start, size, FI_SEND | FI_RECV, 0, 0, 0, &mr, nullptr);
    return error != 0 ? error : fi_close(&mr->fid);
  });
  check(result, "fi_mr_reg");
}

constexpr auto write = access_remotely<&FabricTransport::write, client>;
constexpr auto read = access_remotely<&FabricTransport::read, server>;

constexpr Setup tagged{};
constexpr Setup tagged_safe{.threading = FI_THREAD_SAFE};
constexpr Setup untagged{.caps = FI_MSG | FI_MULTI_RECV};
constexpr Setup one_sided{.caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC};
constexpr Setup unregistered{.registers = false};
// forkverbs registers these for each message. Stock caches them, though another process can replace their
// pages.
constexpr Setup shared{.registers = false, .sharing = MAP_SHARED};
constexpr Setup msg{.type = FI_EP_MSG, .caps = FI_MSG | FI_RMA};
constexpr Setup msg_safe{.type = FI_EP_MSG, .caps = FI_MSG, .threading = FI_THREAD_SAFE};

constexpr Pattern all_patterns[] = {
    {"tagged", tagged, exchange, 1, small_size, 128},
    {"tagged-window", tagged, exchange, window, small_size, 8},
    {"inject-one", tagged, inject, 1, small_size, 128},
    {"beside-shm", tagged, inject, 1, small_size, 128},
    {"inject", tagged, inject, window, small_size, 8},
    {"unexpected", tagged, arrive_unexpected, 1, small_size, 128},
    {"256", tagged, exchange, 1, 256, 128},
    {"delivery", tagged, send_with_completion, 1, 256, 128},
    {"4k", tagged, exchange, 1, 4 * kibibyte, 128},
    {"16k", tagged, exchange, 1, 16 * kibibyte, 32},
    {"32k", tagged, exchange, 1, 32 * kibibyte, 32},
    {"64k", tagged, exchange, 1, 64 * kibibyte, 32},
    {"128k", tagged, exchange, 1, 128 * kibibyte, 32},
    {"256k", tagged, exchange, 1, 256 * kibibyte, 32},
    {"512k", tagged, exchange, 1, 512 * kibibyte, 32},
    {"1m", tagged, exchange, 1, mebibyte, 32},
    {"multi-recv", untagged, multi_receive, 64, small_size, 2},
    {"writedata", one_sided, write_with_data, 1, small_size, 128},
    {"write", one_sided, write, 1, small_size, 64},
    {"read", one_sided, read, 1, small_size, 64},
    {"atomic", one_sided, fetch_add, 1, sizeof(uint64_t), 128},
    {"thread-safe", tagged_safe, exchange, 1, small_size, 64},
    {"msg", msg, exchange, 1, small_size, 128},
    {"msg-window", msg, exchange, window, small_size, 8},
    {"msg-inject", msg, inject, window, small_size, 8},
    {"msg-write", msg, write, 1, small_size, 64},
    {"msg-thread-safe", msg_safe, exchange, 1, small_size, 64},
    {"registration", unregistered, register_and_close, 1, mebibyte, 4, Registering::new_memory},
    {"1m-cached", unregistered, exchange, 1, mebibyte, 4, Registering::new_memory},
    {"1m-uncached", unregistered, exchange, 1, mebibyte, 4, Registering::freely},
    {"1m-shared", shared, exchange, 1, mebibyte, 4, Registering::freely},
};

}  // namespace

std::span<const Pattern> patterns() {
  return all_patterns;
}

const Pattern& find_pattern(const std::string& name) {
  for (const Pattern& pattern : all_patterns) {
    if (name == pattern.name) return pattern;
  }
  fail("there is no scenario called '" + name + "'");
}

FabricTransport& fabric_of(const Traffic& traffic) {
  auto* fabric = dynamic_cast<FabricTransport*>(&traffic.transport());
  require(fabric != nullptr, "only a libfabric provider can do this");
  return *fabric;
}

}  // namespace fabtests::bench
