// SPDX-License-Identifier: BSD-2-Clause
// The right that a large send gives its receiver, as a peer on bare verbs finds it.
#include <rdma/rdma_verbs.h>

#include "protocol/native/handshake.hpp"
#include "test/device/buffer_fixture.hpp"
#include "test/device/buffer_stalls.hpp"
#include "test/faults/raw_peer.hpp"

namespace {
rdma_cm_id* latest_connection = nullptr;
}

// RawPeer cannot read, and keeps its queue pair to itself. The linker's --wrap shows it to these tests.
extern "C" decltype(rdma_create_qp) __real_rdma_create_qp;
extern "C" int __wrap_rdma_create_qp(rdma_cm_id* id, ibv_pd* pd, ibv_qp_init_attr* attributes) {
  latest_connection = id;
  return __real_rdma_create_qp(id, pd, attributes);
}

namespace buffer_test {
namespace {

namespace wire = forkverbs::protocol::native::wire;
using rdm_test::Node;
using rdm_test::Transfer;

constexpr uint64_t contents = 1;
constexpr size_t sample_size = 64;

// Receives each RTS, and reads with their keys when it pleases.
class Reader : faults::RawPeer {
 public:
  explicit Reader(Node& sender) : RawPeer([&sender] { sender.poll(); }), sender_(sender) {
    const Address own = listen();
    sockaddr_in address{};
    std::memcpy(&address, own.bytes, sizeof address);
    const wire::Hello hello{.credits = 16,
                            .incarnation = 1,
                            .attempt = 1,
                            .listening_port = ntohs(address.sin_port),
                            .frame_size = 8320,
                            .eager_limit = 65536};
    const Answer answer = connect(sender.name(), faults::join(hello));
    require(answer.is_accepted, "a proper hello was refused");
    index_ = sender.address_of(own);
    id_ = latest_connection;
    region_.reset(rdma_reg_msgs(id_, sample_.data(), sample_size));
    require(region_ != nullptr, "ibv_reg_mr");
  }

  bool has_windows() const {
    ibv_device_attr device{};
    check(-ibv_query_device(id_->verbs, &device), "ibv_query_device");
    return (device.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B) != 0;
  }

  bool is_soft_roce() const { return std::string_view{id_->verbs->device->name}.starts_with("rxe"); }

  // Has the sender send this memory here, and returns the range in its RTS.
  wire::Range be_offered(Slice memory) {
    fill_pattern(memory, contents);
    sender_.post(
        [&] { return fi_send(sender_.ep(), memory.data, memory.size, memory.desc, index_, &send_); });
    const faults::Bytes frame = receive();
    message_ = faults::load<wire::Rts>(frame, sizeof(wire::Header)).id;
    return faults::load<wire::Range>(frame, sizeof(wire::Header) + sizeof(wire::Rts));
  }

  // Says that it has the message, and does not invalidate the key, as a forkverbs receiver would.
  Transfer& finish() {
    send(faults::join(wire::Header{wire::Type::fin}, wire::Fin{message_}));
    return send_;
  }

  // A refusal ends the connection. Soft-RoCE in Linux 5.10 refuses by silence, so that counts too.
  bool can_read(const wire::Range& range, double seconds) {
    check_errno(rdma_post_read(id_, nullptr, sample_.data(), sample_size, region_.get(), 0, range.address,
                               static_cast<uint32_t>(range.key)),
                "rdma_post_read");
    ibv_wc completion{};
    for (const Deadline deadline{seconds}; !deadline.expired(); usleep(1000)) {
      if (ibv_poll_cq(id_->send_cq, 1, &completion) == 1) return completion.status == IBV_WC_SUCCESS;
    }
    return false;
  }
  bool reads_the_message(const wire::Range& range) {
    return can_read(range, patience()) && has_pattern(sample_.slice(), contents);
  }
  bool is_refused(const wire::Range& range) { return !can_read(range, 0.3); }

 private:
  Node& sender_;
  Transfer& send_ = sender_.blank(0);
  uint32_t message_ = 0;
  fi_addr_t index_ = FI_ADDR_NOTAVAIL;
  rdma_cm_id* id_ = nullptr;
  Mapping sample_{sample_size};
  std::unique_ptr<ibv_mr, int (*)(ibv_mr*)> region_{nullptr, ibv_dereg_mr};
};

// The parameter says whether the buffer is part of a region that the program has registered.
class RemoteKey : public testing::TestWithParam<bool>, public rdm_test::Network {
 protected:
  RemoteKey() {
    set_patience(10);
    if (GetParam()) buffer.desc = pool.emplace(sender.domain(), place.body().data, Place::size).slice().desc;
  }
  // A refused read fails the send, and closing may be the first to say so.
  ~RemoteKey() override { sender.try_close(); }

  Place place;
  Node& sender = add();
  std::optional<Region> pool;
  // It begins and ends within pages.
  Slice buffer = place.body().part(page / 2, pinned_size);
  Reader reader{sender};
};
INSTANTIATE_TEST_SUITE_P(, RemoteKey, testing::Bool(),
                         [](const auto& each) { return each.param ? "pool" : "unregistered"; });

TEST_P(RemoteKey, EndsWithItsTransfer) {
  const wire::Range range = reader.be_offered(buffer);
  ASSERT_TRUE(reader.reads_the_message(range));
  succeed(reader.finish());
  EXPECT_TRUE(reader.is_refused(range));
}

TEST_P(RemoteKey, ReachesNoFurtherThanTheMessage) {
  const wire::Range range = reader.be_offered(buffer);
  ASSERT_TRUE(reader.reads_the_message(range));
  EXPECT_EQ(range.address, reinterpret_cast<uintptr_t>(buffer.data));
  EXPECT_EQ(range.length, buffer.size);
  if (reader.has_windows() && reader.is_soft_roce()) {
    succeed(reader.finish());
    GTEST_SKIP() << "Soft-RoCE checks a read against the window's region, and not against the window";
  }
  EXPECT_TRUE(reader.is_refused({range.address + range.length, sample_size, range.key}));
}

TEST_P(RemoteKey, ServesOnlyThePeerThatItWasSentTo) {
  if (!reader.has_windows()) GTEST_SKIP() << "the device has no memory windows";
  Reader bystander{sender};
  const wire::Range range = reader.be_offered(buffer);
  ASSERT_TRUE(reader.reads_the_message(range));
  EXPECT_TRUE(bystander.is_refused(range));
  EXPECT_TRUE(reader.reads_the_message(range));
  succeed(reader.finish());
}

TEST(RegisteredPool, SendsVaryingSlicesWithNoRegistration) {
  Conversation conversation;
  if (!Reader{conversation.add()}.has_windows()) GTEST_SKIP() << "the device has no memory windows";
  // Shared memory is never cached, so only the region can spare the registrations.
  for (const int sharing : {MAP_PRIVATE, MAP_SHARED}) {
    const Buffer pool{conversation.subject.domain(), 4 * mebibyte, local_access, sharing};
    // The provider's own pools may still have to grow.
    for (const Way way : {Way::send, Way::receive}) conversation.transfer(way, pool.slice(0, pinned_size));
    const uint64_t misses = conversation.status().cache_misses;
    const uint64_t before = registrations();
    for (size_t i = 1; i <= 8; ++i) {
      const Slice slice = pool.slice(i * 400'001, (i % 2 == 0 ? copied_size : pinned_size) + i * 1001);
      conversation.transfer(i % 4 == 3 ? Way::receive : Way::send, slice);
    }
    EXPECT_EQ(registrations(), before);
    EXPECT_EQ(conversation.status().cache_misses, misses);
  }
}

}  // namespace
}  // namespace buffer_test
