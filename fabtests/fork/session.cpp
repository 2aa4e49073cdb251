// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/fork/session.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

namespace fabtests::fork_suite {
namespace {

constexpr size_t small_message = 320;
static_assert(small_message > sizeof(Header));
constexpr double lingering_seconds = 0.1;

// Not a counter, which a child would inherit, nor a PID alone, which it can share with its parent.
uint64_t unique_seed() {
  return static_cast<uint64_t>(monotonic_seconds() * 1e9) ^
         (static_cast<uint64_t>(syscall(SYS_gettid)) << 42);
}

}  // namespace

Session::Session(const Context& context, const Domain& domain, const EndpointOptions& options)
    : context_(context),
      domain_(domain),
      capacity_(domain.prefix() + largest_message(domain)),
      buffer_(domain, 2 * capacity_) {
  endpoints_.push_back(std::make_unique<Endpoint>(connect_to(domain, context.server, options)));
}

Session::~Session() {
  while (!endpoints_.empty()) endpoints_.pop_back();
}

Slice Session::fit(Slice message) const {
  return message.part(0, std::min(message.size, capacity_));
}

void Session::arm() {
  arm(buffer_.slice(capacity_, domain_.prefix() + small_message));
}

void Session::arm(Slice in) {
  in_ = fit(in);
  endpoint().post_receive(reply_, in_);
  armed_ = true;
}

void Session::send(Slice out, Header header) {
  seed_ = header.seed = unique_seed();
  header.reply_size = in_.size - domain_.prefix();
  if (domain_.type() != FI_EP_MSG) header.reply_to = endpoint().name();
  std::memcpy(header_of(domain_, out).data, &header, sizeof header);
  fill_pattern(payload_of(domain_, out), seed_);
  endpoint().send(as_sent(domain_, out));
}

void Session::request() {
  send(buffer_.slice(0, domain_.prefix() + small_message), {});
}

void Session::collect() {
  endpoint().complete(reply_, "the server's reply");
  armed_ = false;
  require(reply_.length == in_.size, "the reply has the wrong length");
  Header header;
  std::memcpy(&header, header_of(domain_, in_).data, sizeof header);
  require(header.seed == seed_, "the buffer does not hold the reply to this request");
  require(header.error != FI_ECRC, "the server saw wrong data");
  if (header.error != 0) fail("the server's RMA", header.error);
  check_pattern(payload_of(domain_, in_), reply_seed(seed_), "the reply");
  window_ = header.memory;
}

void Session::round_trip() {
  if (!armed_) arm();
  request();
  collect();
}

void Session::round_trip(Slice out, Slice in) {
  arm(in);
  send(fit(out), {});
  collect();
}

void Session::converse() {
  round_trip();
  round_trip(buffer_.slice(0, capacity_), buffer_.slice(capacity_, capacity_));
}

void Session::ask(Request request, RemoteSlice memory, size_t size, uint64_t seed) {
  if (!armed_) arm();
  send(buffer_.slice(0, domain_.prefix() + small_message),
       {.request = request, .memory = memory, .memory_size = size, .memory_seed = seed});
  collect();
}

void Session::resume() {
  if (domain_.type() != FI_EP_MSG) return;
  Endpoint& inherited = endpoint();
  inherited.expect_event(FI_SHUTDOWN, "FI_SHUTDOWN on the inherited connection");
  if (armed_ && inherited.receiver() == inherited.get()) {
    require(inherited.await(reply_, {}, "the inherited receive to be cancelled") == FI_ECANCELED,
            "the inherited connection's receive did not end in FI_ECANCELED");
    armed_ = false;
  }
  endpoints_.push_back(
      std::make_unique<Endpoint>(connect_to(domain_, context_.server, {.lender = &inherited})));
}

void Session::close_endpoints() {
  for (; !endpoints_.empty(); endpoints_.pop_back()) endpoint().close();
}

Client::Client(const Context& context, Info info, const EndpointOptions& options)
    : domain(std::move(info)), session(context, domain, options) {
  session.round_trip();
}

void talk_afresh(const Context& context) {
  Client client(context);
  client.session.converse();
}

void talk_as_child(const Context& context, Session& inherited) {
  talk_afresh(context);
  if (!context.inherit) return;
  inherited.resume();
  inherited.converse();
}

EndpointOptions with_srx(const Context& context) {
  return {.shared_receive = context.options.type == FI_EP_MSG};
}

Info get_info_without_local_mr(const Context& context) {
  const Info hints = make_hints(context.options);
  hints->domain_attr->mr_mode &= ~FI_MR_LOCAL;
  try {
    return get_info(context.options, *hints);
  } catch (const Failure& failure) {
    if (failure.code() == FI_ENODATA) throw Skip("the provider sends only registered buffers");
    throw;
  }
}

Deadline child_deadline() {
  return Deadline(2 * patience());
}

void in_child(const std::function<void()>& body, const Child::Fork& fork_call) {
  Child([&](const Channel&) { body(); }, fork_call).join("child", child_deadline());
}

void linger(Endpoint& first, Endpoint& second) {
  for (const Deadline end(lingering_seconds); !end.expired(); usleep(1000)) {
    first.progress();
    second.progress();
  }
}

}  // namespace fabtests::fork_suite
