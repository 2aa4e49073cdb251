// SPDX-License-Identifier: BSD-2-Clause
// A process's endpoints share one stream of device events, and whoever reads a fault must wake the rest.
#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <atomic>

#include "test/device/msg_support.hpp"

namespace {

std::atomic<bool> failure_is_staged{false};

}  // namespace

// A staged event leaves the device's descriptor silent, as a real one does once another thread has read it.
extern "C" [[gnu::visibility("default")]] int ibv_get_async_event(ibv_context* context,
                                                                  ibv_async_event* event) {
  if (failure_is_staged.exchange(false)) {
    *event = {.event_type = IBV_EVENT_DEVICE_FATAL};
    return 0;
  }
  const auto real = reinterpret_cast<decltype(&ibv_get_async_event)>(dlsym(RTLD_NEXT, "ibv_get_async_event"));
  return real(context, event);
}

namespace msg_test {
namespace {

class MsgDeviceEvents : public Msg {
 protected:
  static int try_wait(const Domain& owner, fid* handle) { return fi_trywait(owner.fabric(), &handle, 1); }

  void let_the_client_read_a_failure() {
    failure_is_staged = true;
    EXPECT_EQ(try_wait(domain, &pair.client.eq->fid), -FI_EAGAIN);
    EXPECT_FALSE(failure_is_staged.exchange(false));
  }

  BarePair pair{domain};
};

TEST_F(MsgDeviceEvents, AFaultThatAnotherReadsWakesASleepingRdmEndpoint) {
  const Domain rdm{find_info(options_for(FI_EP_RDM))};
  const Buffer buffer(rdm, 64);
  Operation receive;
  Endpoint sleeper(rdm, {.wait = FI_WAIT_FD});
  sleeper.post_receive(receive, buffer.slice());
  fid* cq = &sleeper.cq()->fid;
  ASSERT_EQ(try_wait(rdm, cq), 0);
  ASSERT_FALSE(is_readable(wait_fd_of(cq), 0));

  let_the_client_read_a_failure();
  EXPECT_TRUE(is_readable(wait_fd_of(cq), 0));
  EXPECT_EQ(sleeper.await(receive), FI_ENODEV);
  EXPECT_EQ(try_wait(rdm, cq), 0);
  EXPECT_FALSE(is_readable(wait_fd_of(cq), 0));
}

TEST_F(MsgDeviceEvents, AFaultThatAnotherReadsWakesASleepingEq) {
  // The client's disconnection would wake its own peer, so the sleeper is a request that nobody answers.
  const Listener listener(domain);
  const Endpoint sleeper(domain);
  check(fi_connect(sleeper.get(), listener.name().bytes, nullptr, 0), "fi_connect");
  const Notice request = next_notice(listener.eq(), sleeper.eq());
  fid* eq = &sleeper.eq()->fid;
  ASSERT_EQ(try_wait(domain, eq), 0);
  ASSERT_FALSE(is_readable(wait_fd_of(eq), 0));

  let_the_client_read_a_failure();
  EXPECT_TRUE(is_readable(wait_fd_of(eq), 0));
  EXPECT_EQ(next_notice(sleeper.eq()).error, FI_ENODEV);
  EXPECT_EQ(try_wait(domain, eq), 0);
  EXPECT_FALSE(is_readable(wait_fd_of(eq), 0));
}

}  // namespace
}  // namespace msg_test
