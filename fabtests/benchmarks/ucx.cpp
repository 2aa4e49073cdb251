// SPDX-License-Identifier: BSD-2-Clause
// UCX's tagged message, counted as the providers' is. Usage: measure_ucx -s ADDRESS -c FOLDER PATTERN...

// Linters see this file on machines without UCX.
#if __has_include(<ucp/api/ucp.h>)

#include <netdb.h>
#include <ucp/api/ucp.h>

#include <utility>

#include "fabtests/benchmarks/command_line.hpp"

namespace fabtests::bench {
namespace {

void check_ucx(ucs_status_t status, const char* what) {
  if (status != UCS_OK) fail(std::string(what) + ": " + ucs_status_string(status));
}

// Its objects last until the process exits.
class Ucx final : public Transport {
 public:
  Ucx(Meter& meter, const std::string& address, size_t size) : Transport(meter, size) {
    const ucp_params_t parameters{.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context = nullptr;
    check_ucx(ucp_init(&parameters, nullptr, &context), "ucp_init");
    const ucp_worker_params_t single{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SINGLE};
    for (End& end : ends_) check_ucx(ucp_worker_create(context, &single, &end.worker), "ucp_worker_create");

    const sockaddr_storage listening = listen(address);
    const ucp_ep_params_t to_listener{
        .field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
        .sockaddr = {reinterpret_cast<const sockaddr*>(&listening), sizeof listening}};
    check_ucx(ucp_ep_create(ends_[client].worker, &to_listener, &ends_[client].ep), "ucp_ep_create");
  }

  bool receive(Side side, Slice into) override {
    End& end = ends_[side];
    ucp_request_param_t parameters = notifying(end);
    parameters.cb.recv = [](void* request, ucs_status_t status, const ucp_tag_recv_info_t*, void* owner) {
      finish(request, status, owner);
    };
    return started(end, meter().count([&] {
      return ucp_tag_recv_nbx(end.worker, into.data, into.size, 0, UINT64_MAX, &parameters);
    }));
  }

  bool send(Side side, Slice from) override {
    End& end = ends_[side];
    ucp_request_param_t parameters = notifying(end);
    parameters.cb.send = finish;
    return started(
        end, meter().count([&] { return ucp_tag_send_nbx(end.ep, from.data, from.size, 0, &parameters); }));
  }

  // With no callback. A send that cannot complete at once is left to UCX.
  bool inject(Slice from) override {
    ucp_ep_h ep = ends_[client].ep;
    const ucp_request_param_t parameters{};
    ucs_status_ptr_t request = meter().count([&] {
      ucs_status_ptr_t pending = ucp_tag_send_nbx(ep, from.data, from.size, 0, &parameters);
      if (UCS_PTR_IS_PTR(pending)) ucp_request_free(pending);
      return pending;
    });
    if (UCS_PTR_IS_ERR(request)) check_ucx(UCS_PTR_STATUS(request), "starting a transfer");
    return true;
  }

  size_t poll(Side side) override {
    End& end = ends_[side];
    meter().count([&] { return ucp_worker_progress(end.worker); });
    check_ucx(end.status, "a transfer");
    return std::exchange(end.finished, 0);
  }

 private:
  struct End {
    ucp_worker_h worker = nullptr;
    ucp_ep_h ep = nullptr;
    size_t finished = 0;
    ucs_status_t status = UCS_OK;
  };

  static ucp_request_param_t notifying(End& end) {
    return {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA, .user_data = &end};
  }

  static bool started(End& end, ucs_status_ptr_t request) {
    if (UCS_PTR_IS_ERR(request)) check_ucx(UCS_PTR_STATUS(request), "starting a transfer");
    if (request == nullptr) ++end.finished;
    return true;
  }

  static void finish(void* request, ucs_status_t status, void* owner) {
    End& end = *static_cast<End*>(owner);
    ++end.finished;
    if (status != UCS_OK) end.status = status;
    ucp_request_free(request);
  }

  static void accept(ucp_conn_request_h request, void* owner) {
    End& end = *static_cast<End*>(owner);
    const ucp_ep_params_t parameters{.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request};
    end.status = ucp_ep_create(end.worker, &parameters, &end.ep);
  }

  sockaddr_storage listen(const std::string& address) {
    addrinfo* found = nullptr;
    require(getaddrinfo(address.c_str(), nullptr, nullptr, &found) == 0, "-s takes the device's address");
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> source(found, freeaddrinfo);
    const ucp_listener_params_t parameters{
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {source->ai_addr, source->ai_addrlen},
        .conn_handler = {accept, &ends_[server]}};
    ucp_listener_h listener = nullptr;
    check_ucx(ucp_listener_create(ends_[server].worker, &parameters, &listener), "ucp_listener_create");
    ucp_listener_attr_t attributes{.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    check_ucx(ucp_listener_query(listener, &attributes), "ucp_listener_query");
    return attributes.sockaddr;
  }

  std::array<End, 2> ends_;
};

}  // namespace
}  // namespace fabtests::bench

int main(int argc, char** argv) {
  using namespace fabtests::bench;
  const auto open = [](Meter& meter, const fabtests::Options& options, const Setup& setup) {
    return std::make_unique<Ucx>(meter, options.source, setup.memory);
  };
  return run_command_line(argc, argv, open);
}

#endif
