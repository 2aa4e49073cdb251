// SPDX-License-Identifier: BSD-2-Clause
// Times UCX between two processes of this host. Usage: shm_ucx <PATTERNS

// Linters see this file on machines without UCX.
#if __has_include(<ucp/api/ucp.h>)

#include <ucp/api/ucp.h>

#include "fabtests/benchmarks/shm_timing.hpp"

namespace fabtests::bench {
namespace {

void check_ucx(ucs_status_t status, const char* what) {
  if (status != UCS_OK) fail(std::string(what) + ": " + ucs_status_string(status));
}

// Its objects last until the process exits.
class UcxLink {
 public:
  explicit UcxLink(const Channel& peer) {
    const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context = nullptr;
    check_ucx(ucp_init(&features, nullptr, &context), "ucp_init");
    const ucp_worker_params_t single{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SINGLE};
    check_ucx(ucp_worker_create(context, &single, &worker_), "ucp_worker_create");

    ucp_address_t* own = nullptr;
    size_t length = 0;
    check_ucx(ucp_worker_get_address(worker_, &own, &length), "ucp_worker_get_address");
    peer.send(length);
    peer.send_bytes(own, length);
    std::vector<std::byte> address(peer.receive<size_t>());
    peer.receive_bytes(address.data(), address.size());
    const ucp_ep_params_t to_peer{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                  .address = reinterpret_cast<ucp_address_t*>(address.data())};
    check_ucx(ucp_ep_create(worker_, &to_peer, &ep_), "ucp_ep_create");
  }

  void send(const void* data, size_t size) { track(ucp_tag_send_nbx(ep_, data, size, 0, &no_callback_)); }
  void receive(void* data, size_t size) {
    track(ucp_tag_recv_nbx(worker_, data, size, 0, UINT64_MAX, &no_callback_));
  }
  void wait() {
    for (void* request : requests_) {
      ucs_status_t status = UCS_INPROGRESS;
      while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) ucp_worker_progress(worker_);
      check_ucx(status, "a transfer");
      ucp_request_free(request);
    }
    requests_.clear();
  }

 private:
  void track(ucs_status_ptr_t request) {
    if (UCS_PTR_IS_ERR(request)) check_ucx(UCS_PTR_STATUS(request), "starting a transfer");
    if (request != nullptr) requests_.push_back(request);
  }

  const ucp_request_param_t no_callback_{};
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h ep_ = nullptr;
  std::vector<void*> requests_;
};

}  // namespace
}  // namespace fabtests::bench

int main(int /*argc*/, char** argv) try {
  fabtests::bench::time_patterns<fabtests::bench::UcxLink>();
  return 0;
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s: %s\n", argv[0], failure.what());
  return 1;
}

#endif
