// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "fabtests/common/endpoint.hpp"

namespace fabtests {

// A listening passive endpoint at the domain's source address, with an EQ of its own.
class Listener {
 public:
  explicit Listener(const Domain& domain);

  fid_pep* get() const { return pep_.get(); }
  fid_eq* eq() const { return eq_.get(); }
  Address name() const { return name_of(&pep_->fid); }

  // The next connection request, or null.
  Info poll_request() const;
  // Waits for a request, accepts it and waits until it is connected.
  Endpoint accept(const EndpointOptions& options = {}) const;
  // As the destructor, but throws if a close fails.
  void close();

 private:
  const Domain* domain_;
  Fid<fid_eq> eq_;
  Fid<fid_pep> pep_;
};

// These two start a MSG connection; FI_CONNECTED follows on the endpoint's EQ.
Endpoint start_connect(const Domain& domain, const Address& to, const EndpointOptions& options = {});
Endpoint start_accept(const Domain& domain, const fi_info& request, const EndpointOptions& options = {});

// An endpoint of any type that is ready to send to `to`: connected, or with it as the default peer.
Endpoint connect_to(const Domain& domain, const Address& to, const EndpointOptions& options = {});

// Two endpoints of any type in one thread, ready to send to each other, and each other's partners.
class Pair {
 public:
  explicit Pair(const Domain& domain, const EndpointOptions& options = {}) : Pair(domain, domain, options) {}
  Pair(const Domain& of_client, const Domain& of_server, const EndpointOptions& options = {});
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;

  Endpoint& client() { return *client_; }
  Endpoint& server() { return *server_; }

 private:
  void connect(const Domain& of_client, const Domain& of_server, const EndpointOptions& options);

  std::unique_ptr<Endpoint> client_;
  std::unique_ptr<Endpoint> server_;
};

// Sends a patterned message between two ends in one thread, through fresh buffers, and checks it.
void exchange(Endpoint& from, Endpoint& to, size_t size, uint64_t seed);

}  // namespace fabtests
