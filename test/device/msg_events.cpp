// SPDX-License-Identifier: BSD-2-Clause
// Event queues, and sleeping on them and on CQs.
#include <thread>

#include "test/device/msg_support.hpp"

namespace msg_test {
namespace {

class MsgEvents : public Msg {
 protected:
  Fid<fid_eq> open_writable(fi_wait_obj wait = FI_WAIT_FD, fid_wait* set = nullptr) {
    fi_eq_attr attributes{.flags = FI_WRITE, .wait_obj = wait, .wait_set = set};
    fid_eq* eq = nullptr;
    check(fi_eq_open(domain.fabric(), &attributes, &eq, nullptr), "fi_eq_open");
    return Fid<fid_eq>{eq};
  }

  static void write(fid_eq* eq, uint64_t data) {
    const fi_eq_entry entry{.data = data};
    require(fi_eq_write(eq, FI_NOTIFY, &entry, sizeof entry, 0) == sizeof entry, "fi_eq_write failed");
  }

  int try_wait(fid* handle) { return fi_trywait(domain.fabric(), &handle, 1); }

  uint32_t type = 0;
  fi_eq_entry entry{};
};

TEST_F(MsgEvents, WrittenEventsComeBackInOrderAndPeekingKeepsThem) {
  const auto eq = open_writable();
  for (uint64_t i = 0; i < 100; ++i) write(eq.get(), i);
  EXPECT_EQ(fi_eq_read(eq.get(), &type, &entry, sizeof entry - 1, 0), -FI_ETOOSMALL);
  for (uint64_t i = 0; i < 200; ++i) {
    ASSERT_EQ(fi_eq_read(eq.get(), &type, &entry, sizeof entry, i % 2 == 0 ? FI_PEEK : 0),
              ssize_t{sizeof entry});
    ASSERT_EQ(type, FI_NOTIFY);
    ASSERT_EQ(entry.data, i / 2);
  }
  EXPECT_EQ(fi_eq_read(eq.get(), &type, &entry, sizeof entry, 0), -FI_EAGAIN);
  fi_eq_err_entry error{};
  EXPECT_EQ(fi_eq_readerr(eq.get(), &error, 0), -FI_EAGAIN);
}

TEST_F(MsgEvents, BadArgumentsAreRefused) {
  const auto eq = open_eq(domain.fabric());
  EXPECT_EQ(fi_eq_write(eq.get(), FI_NOTIFY, &entry, sizeof entry, 0), -FI_EINVAL);
  EXPECT_EQ(fi_eq_read(eq.get(), nullptr, &entry, sizeof entry, 0), -FI_EINVAL);
  EXPECT_EQ(fi_eq_readerr(eq.get(), nullptr, 0), -FI_EINVAL);
  fid_eq* other = nullptr;
  fi_eq_attr attributes{.flags = FI_PEEK};
  EXPECT_EQ(fi_eq_open(domain.fabric(), &attributes, &other, nullptr), -FI_EBADFLAGS);
  attributes = {.wait_obj = FI_WAIT_MUTEX_COND};
  EXPECT_EQ(fi_eq_open(domain.fabric(), &attributes, &other, nullptr), -FI_ENOSYS);
  const Listener listener(domain);
  EXPECT_EQ(fi_close(&listener.eq()->fid), -FI_EBUSY);
}

TEST_F(MsgEvents, ABlockingReadTimesOutOrIsWokenByAWrite) {
  const auto eq = open_writable();
  const double start = monotonic_seconds();
  EXPECT_EQ(fi_eq_sread(eq.get(), &type, &entry, sizeof entry, 50, 0), -FI_EAGAIN);
  EXPECT_GE(monotonic_seconds() - start, 0.05);
  const std::jthread writer([&] {
    usleep(20'000);
    write(eq.get(), 7);
  });
  EXPECT_EQ(fi_eq_sread(eq.get(), &type, &entry, sizeof entry, -1, FI_PEEK), ssize_t{sizeof entry});
  EXPECT_EQ(entry.data, 7U);
}

TEST_F(MsgEvents, TheDescriptorIsReadableWhileThereIsAnEvent) {
  const auto eq = open_writable();
  const int fd = wait_fd_of(&eq->fid);
  EXPECT_EQ(try_wait(&eq->fid), 0);
  EXPECT_FALSE(is_readable(fd, 0));
  write(eq.get(), 1);
  EXPECT_TRUE(is_readable(fd, 0));
  EXPECT_EQ(try_wait(&eq->fid), -FI_EAGAIN);
  check(fi_eq_read(eq.get(), &type, &entry, sizeof entry, 0), "fi_eq_read");
  EXPECT_FALSE(is_readable(fd, 0));
}

TEST_F(MsgEvents, AWaitSetWakesForItsEq) {
  fi_wait_attr attributes{.wait_obj = FI_WAIT_FD};
  fid_wait* opened = nullptr;
  check(fi_wait_open(domain.fabric(), &attributes, &opened), "fi_wait_open");
  const Fid<fid_wait> set{opened};
  const auto eq = open_writable(FI_WAIT_SET, opened);
  EXPECT_EQ(fi_wait(opened, 10), -FI_ETIMEDOUT);
  write(eq.get(), 1);
  EXPECT_EQ(fi_wait(opened, 5000), 0);
}

TEST_F(MsgEvents, AConnectionRequestWakesTheListenersDescriptor) {
  const Listener listener(domain);
  const int fd = wait_fd_of(&listener.eq()->fid);
  ASSERT_EQ(try_wait(&listener.eq()->fid), 0);
  const Endpoint client = start_connect(domain, listener.name());
  for (Deadline deadline; !is_readable(fd, 1); deadline.pause("the descriptor"))
    ASSERT_TRUE(is_quiet(client.eq()));
  EXPECT_EQ(next_notice(listener.eq()).type, FI_CONNREQ);
}

TEST_F(MsgEvents, AMessageWakesASleepingCq) {
  const Buffer buffer(domain, 64);
  const BarePair pair(domain, {.wait = FI_WAIT_FD});
  fid_cq* cq = pair.server.rx.get();
  const auto post = [&] {
    check(fi_recv(pair.server.ep.get(), buffer.data(), 64, buffer.slice().desc, 0, &type), "fi_recv");
  };
  const auto send = [&] { EXPECT_EQ(fi_inject(pair.client.ep.get(), "hello", 5, 0), 0); };
  fi_cq_tagged_entry completion{};

  post();
  EXPECT_EQ(fi_cq_sread(cq, &completion, 1, nullptr, 20), -FI_EAGAIN);
  ASSERT_EQ(try_wait(&cq->fid), 0);
  EXPECT_FALSE(is_readable(wait_fd_of(&cq->fid), 0));
  send();
  EXPECT_TRUE(is_readable(wait_fd_of(&cq->fid), 3000));
  EXPECT_EQ(try_wait(&cq->fid), -FI_EAGAIN);
  EXPECT_EQ(fi_cq_read(cq, &completion, 1), 1);

  post();
  const std::jthread sender([&] {
    usleep(20'000);
    send();
  });
  EXPECT_EQ(fi_cq_sread(cq, &completion, 1, nullptr, 3000), 1);
  EXPECT_EQ(completion.len, 5U);
}

TEST_F(MsgEvents, ASleeperOnTheCqLearnsOfAClosedPeerWithoutReadingTheEq) {
  const Buffer buffer(domain, 64);
  BarePair pair(domain, {.wait = FI_WAIT_FD});
  check(fi_recv(pair.server.ep.get(), buffer.data(), 64, buffer.slice().desc, 0, &type), "fi_recv");
  pair.client.ep.reset();
  fi_cq_tagged_entry completion{};
  EXPECT_EQ(fi_cq_sread(pair.server.rx.get(), &completion, 1, nullptr, 3000), -FI_EAVAIL);
  EXPECT_EQ(next_completion(pair.server.rx.get()).err, FI_ECANCELED);
  EXPECT_EQ(next_notice(pair.server.eq.get()).type, FI_SHUTDOWN);
}

}  // namespace
}  // namespace msg_test
