// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "protocol/native/connection.hpp"

namespace forkverbs::protocol::native {

// A peer's access to our memory, as counters and the CQ show it.
struct RemoteAccess {
  // FI_RMA or FI_ATOMIC, a direction, and perhaps FI_REMOTE_CQ_DATA. Zero if there is nothing to report.
  uint64_t flags = 0;
  size_t length = 0;
  uint64_t data = 0;
};

// The answer to an atomic, a notice or a key query. Its payload follows it.
struct Reply : Operation {
  static constexpr Kind own_kind = Kind::reply;
  uint32_t request_id;
  wire::Verdict verdict;
  RemoteAccess access;
};

// Answers requests. An access is reported after its reply has gone, since the application may then stop
// calling us.
class Replies {
 public:
  Replies(Operations& operations, Reporter& reporter) noexcept
      : operations_{operations}, reporter_{reporter} {}

  // Gets all the memory that it needs, and then calls `serve(payload)` for the verdict.
  template <class Serve>
  Outcome answer(Connection& connection, uint32_t request_id, const RemoteAccess& access, size_t payload_size,
                 Serve serve) noexcept {
    const bool wants_reply = request_id != wire::no_id;
    if (wants_reply && !connection.may_owe_reply()) return Outcome::violation;
    auto* reply = operations_.create<Reply>(payload_size);
    if (reply == nullptr) return Outcome::later;
    if ((access.flags & FI_REMOTE_CQ_DATA) != 0 && !reporter_.accept_remote_data()) {
      operations_.destroy(*reply);
      return Outcome::later;
    }
    reply->request_id = request_id;
    reply->access = access;
    reply->verdict = serve(BlockPool::payload_of(*reply));
    connection.begin(*reply);
    if (wants_reply) {
      connection.owe_reply();
      connection.enqueue_response(*reply);
    } else {
      end(*reply, reply->verdict == wire::Verdict::success);
    }
    return Outcome::handled;
  }

  bool advance(Connection& connection, Reply& reply) noexcept {
    const bool succeeded = reply.verdict == wire::Verdict::success;
    if (!connection.send_reply(reply.request_id, reply.verdict,
                               {BlockPool::payload_of(reply), succeeded ? reply.payload_size : 0}))
      return false;
    end(reply, succeeded);
    return true;
  }

  // The access has happened all the same. In a child it is the parent's to report.
  void fail(Reply& reply, int error) noexcept {
    end(reply, reply.verdict == wire::Verdict::success && error != FI_ECANCELED);
  }

 private:
  void end(Reply& reply, bool reports) noexcept {
    const RemoteAccess& access = reply.access;
    if (reports && access.flags != 0) reporter_.count_remote_access((access.flags & FI_REMOTE_WRITE) != 0);
    if ((access.flags & FI_REMOTE_CQ_DATA) != 0) {
      reports ? reporter_.tell({.flags = access.flags, .len = access.length, .data = access.data},
                               reply.connection->peer().index)
              : reporter_.withdraw_receive();
    }
    operations_.destroy(reply);
  }

  Operations& operations_;
  Reporter& reporter_;
};

}  // namespace forkverbs::protocol::native
