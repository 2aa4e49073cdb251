// SPDX-License-Identifier: BSD-2-Clause
#include <cstring>
#include <set>

#include "test/device/rdm_fixture.hpp"
#include "test/unit/atomic_model.hpp"

namespace rdm_test {
namespace {

using fabtests::RemoteSlice;

enum Form : uint8_t { plain, fetching, comparing };

struct Call {
  Form form;
  fi_op op;
  fi_datatype datatype;
  size_t count = 1;
  uint64_t flags = FI_DELIVERY_COMPLETE;
};

int ask_valid(fid_ep* ep, const Call& call, size_t* count) {
  const std::array valid{fi_atomicvalid, fi_fetch_atomicvalid, fi_compare_atomicvalid};
  return valid[call.form](ep, call.datatype, call.op, count);
}

std::vector<Call> all_calls() {
  std::vector<Call> calls;
  for (const Form form : {plain, fetching, comparing}) {
    for (unsigned op = 0; op < atomic_model::op_count; ++op) {
      for (unsigned datatype = 0; datatype < atomic_model::datatype_count; ++datatype) {
        calls.push_back({form, static_cast<fi_op>(op), static_cast<fi_datatype>(datatype), 5});
      }
    }
  }
  return calls;
}

bool is_defined(const Call& call) {
  return atomic_model::is_defined(call.op, call.datatype) &&
         (call.form == comparing) == (call.op >= FI_CSWAP) &&
         (call.form != plain || call.op != FI_ATOMIC_READ);
}

template <class T>
T value_in(const Transfer& transfer) {
  T value;
  std::memcpy(&value, transfer.data(), sizeof value);
  return value;
}

class Atomics : public RdmPair {
 protected:
  // Returns the context, which also receives the result.
  Transfer& post(const Call& call, const atomic_model::Example& example, RemoteSlice to) {
    Transfer& operand = a.blank(example.operand.size());
    Transfer& compare = a.blank(example.compare.size());
    Transfer& result = a.blank(example.target.size());
    operand.fill(example.operand);
    compare.fill(example.compare);
    const fi_ioc operands{call.op == FI_ATOMIC_READ ? nullptr : operand.data(), call.count};
    const fi_ioc compares{compare.data(), call.count};
    fi_ioc results{result.data(), call.count};
    const fi_rma_ioc remote{to.address, call.count, to.key};
    const fi_msg_atomic message{&operands, nullptr,       1,       a.address_of(b), &remote,
                                1,         call.datatype, call.op, &result,         0x1234};
    a.post([&] {
      if (call.form == plain) return fi_atomicmsg(a.ep(), &message, call.flags);
      if (call.form == fetching)
        return fi_fetch_atomicmsg(a.ep(), &message, &results, nullptr, 1, call.flags);
      return fi_compare_atomicmsg(a.ep(), &message, &compares, nullptr, 1, &results, nullptr, 1, call.flags);
    });
    return result;
  }

  atomic_model::Example example_for(const Call& call) {
    return atomic_model::make_example(call.op, call.datatype, call.count, random_);
  }

  void check(const Call& call, Transfer& window) {
    SCOPED_TRACE(testing::Message() << "form " << +call.form << ", op " << call.op << ", type "
                                    << call.datatype);
    const atomic_model::Example example = example_for(call);
    window.reuse();
    window.fill(example.target);
    Transfer& result = post(call, example, window.remote());
    EXPECT_EQ(succeed(result).flags, FI_ATOMIC | (call.form == plain ? FI_WRITE : FI_READ));
    EXPECT_TRUE(window.holds(example.expected));
    EXPECT_TRUE(result.holds(call.form == plain ? Bytes{} : example.target));
  }

  void expect_refused(const Call& call, RemoteSlice to) {
    Transfer& result = post(call, example_for(call), to);
    EXPECT_NE(next(result).err, 0);
    EXPECT_TRUE(result.holds({}));
  }

 private:
  std::mt19937 random_{3};
};

TEST_F(Atomics, ValidityFollowsTheManual) {
  const std::array<uint64_t, 3> query_flags{0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC};
  for (const Call& call : all_calls()) {
    size_t count = 0;
    fi_atomic_attr attr{};
    const int expected = is_defined(call) ? 0 : -FI_EOPNOTSUPP;
    ASSERT_EQ(ask_valid(a.ep(), call, &count), expected) << "op " << call.op << ", type " << call.datatype;
    ASSERT_EQ(fi_query_atomic(a.domain().get(), call.datatype, call.op, &attr, query_flags[call.form]),
              expected);
    if (expected != 0) continue;
    EXPECT_GE(count, call.count);
    EXPECT_EQ(std::tuple(attr.count, attr.size), std::tuple(count, atomic_model::size_of(call.datatype)));
  }
}

TEST_F(Atomics, EveryOperationOnEveryDatatype) {
  Transfer& window = b.window(256);
  for (const Call& call : all_calls()) {
    if (is_defined(call)) check(call, window);
  }
}

TEST_F(Atomics, TheLargestCountWorksAndTheNextIsRefused) {
  for (Call call : {Call{plain, FI_BXOR, FI_UINT8},
                    {fetching, FI_SUM, FI_INT64},
                    {fetching, FI_ATOMIC_READ, FI_INT32},
                    {comparing, FI_CSWAP_NE, FI_UINT64}}) {
    ASSERT_EQ(ask_valid(a.ep(), call, &call.count), 0);
    Transfer& window = b.window((call.count + 1) * atomic_model::size_of(call.datatype));
    check(call, window);
    ++call.count;
    EXPECT_THROW(post(call, example_for(call), window.remote()), fabtests::Failure);
  }
}

TEST_F(Atomics, EveryFormOfCallInOrder) {
  Transfer& window = b.window(16);
  window.fill(Bytes(16));
  const RemoteSlice to = window.remote();
  const fi_addr_t peer = a.address_of(b);
  std::array<uint64_t, 2> one{1, 1};
  std::array<uint64_t, 4> gaps{10, 0, 20, 0};
  const std::array<fi_ioc, 2> pieces{{{gaps.data(), 1}, {&gaps[2], 1}}};
  std::array<uint64_t, 2> guess{24, 0};
  const std::array<fi_ioc, 2> guesses{{{&guess[1], 1}, {guess.data(), 1}}};
  std::array<std::array<uint64_t, 2>, 4> seen{};
  std::array<fi_ioc, 2> reversed{{{&seen[1][1], 1}, {seen[1].data(), 1}}};
  fi_ioc last{seen[3].data(), 2};
  std::array done{&a.blank(0), &a.blank(0), &a.blank(0), &a.blank(0), &a.blank(0), &a.blank(0)};
  fid_ep* ep = a.ep();
  const uint64_t at = to.address;
  const uint64_t key = to.key;
  auto injected = one;
  a.post([&] { return fi_inject_atomic(ep, injected.data(), 2, peer, at, key, FI_UINT64, FI_SUM); });
  injected = {99, 99};
  a.post([&] { return fi_atomic(ep, one.data(), 2, nullptr, peer, at, key, FI_UINT64, FI_SUM, done[0]); });
  a.post(
      [&] { return fi_atomicv(ep, pieces.data(), nullptr, 2, peer, at, key, FI_UINT64, FI_SUM, done[1]); });
  a.post([&] {
    return fi_fetch_atomic(ep, one.data(), 2, nullptr, seen[0].data(), nullptr, peer, at, key, FI_UINT64,
                           FI_SUM, done[2]);
  });
  a.post([&] {
    return fi_fetch_atomicv(ep, pieces.data(), nullptr, 2, reversed.data(), nullptr, 2, peer, at, key,
                            FI_UINT64, FI_SUM, done[3]);
  });
  a.post([&] {
    return fi_compare_atomic(ep, one.data(), 2, nullptr, guess.data(), nullptr, seen[2].data(), nullptr, peer,
                             at, key, FI_UINT64, FI_CSWAP_GT, done[4]);
  });
  a.post([&] {
    return fi_compare_atomicv(ep, pieces.data(), nullptr, 2, guesses.data(), nullptr, 2, &last, nullptr, 1,
                              peer, at, key, FI_UINT64, FI_CSWAP_LT, done[5]);
  });
  for (Transfer* context : done) succeed(*context);
  using Pair = std::array<uint64_t, 2>;
  EXPECT_EQ(seen, (std::array<Pair, 4>{{{12, 22}, {23, 13}, {23, 43}, {1, 43}}}));
  EXPECT_EQ(value_in<Pair>(window), (Pair{10, 20}));
}

TEST_F(Atomics, ManyInFlightFromTwoPeersEachSeeAnotherValue) {
  Node& c = add();
  Transfer& window = b.window(8);
  window.fill(Bytes(8));
  const RemoteSlice to = window.remote();
  const uint64_t one = 1;
  std::vector<Transfer*> results;
  for (int i = 0; i < 400; ++i) {
    Node& node = i % 2 == 0 ? a : c;
    Transfer& result = *results.emplace_back(&node.blank(8));
    node.post([&] {
      return fi_fetch_atomic(node.ep(), &one, 1, nullptr, result.data(), nullptr, node.address_of(b),
                             to.address, to.key, FI_UINT64, FI_SUM, &result);
    });
  }
  std::set<uint64_t> seen;
  for (Transfer* result : results) {
    succeed(*result);
    seen.insert(value_in<uint64_t>(*result));
  }
  EXPECT_EQ(std::tuple(seen.size(), value_in<uint64_t>(window)), std::tuple(400, 400));
}

TEST_F(Atomics, RemoteCqData) {
  check({plain, FI_SUM, FI_INT32, 1, FI_REMOTE_CQ_DATA | FI_DELIVERY_COMPLETE}, b.window(4));
  const Completion event = next_event(b);
  EXPECT_EQ(std::tuple(event.flags, event.data),
            std::tuple(FI_ATOMIC | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, 0x1234));
}

TEST_F(Atomics, KeyRangeAndRightsAreChecked) {
  Transfer& window = b.window(16);
  Transfer& read_only = b.window(16, 1, FI_REMOTE_READ);
  Transfer& write_only = b.window(16, 1, FI_REMOTE_WRITE);
  Transfer& closed = b.window(16);
  const RemoteSlice gone = closed.remote();
  closed.region().close();
  const RemoteSlice right = window.remote();
  for (const Call& call : {Call{plain, FI_SUM, FI_UINT64, 2},
                           {fetching, FI_SUM, FI_UINT64, 2},
                           {comparing, FI_CSWAP_NE, FI_UINT64, 2}}) {
    for (const RemoteSlice wrong : {RemoteSlice{right.address, right.key ^ 1},
                                    {right.address, ~right.key},
                                    {right.address + 1, right.key},
                                    {right.address - 1, right.key},
                                    {~uint64_t{7}, right.key},
                                    read_only.remote(),
                                    gone}) {
      expect_refused(call, wrong);
    }
    if (call.form != plain) expect_refused(call, write_only.remote());
  }
  for (const Transfer* one : {&window, &read_only, &write_only, &closed})
    EXPECT_TRUE(one->holds(one->payload()));
  check({fetching, FI_ATOMIC_READ, FI_UINT64, 2}, read_only);
  check({plain, FI_SUM, FI_UINT64, 2}, write_only);
}

}  // namespace
}  // namespace rdm_test
