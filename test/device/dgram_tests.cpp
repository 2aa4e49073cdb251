// SPDX-License-Identifier: BSD-2-Clause
// FI_EP_DGRAM, also against the stock provider and in a child.
#include <cstring>

#include "fabtests/common/process.hpp"
#include "test/device/msg_support.hpp"

namespace msg_test {
namespace {

constexpr size_t prefix = 40;
constexpr size_t room = 8192;

// Only a receive buffer has the prefix.
void pass(Endpoint& from, Endpoint& to, size_t size, uint64_t seed) {
  const Buffer source(from.domain(), room);
  const Buffer target(to.domain(), room);
  fill_pattern(source.slice(), seed);
  Operation arrival;
  to.post_receive(arrival, target.slice());
  from.send(source.slice(0, size));
  to.complete(arrival, "a datagram");
  require(arrival.length == prefix + size, "a datagram arrived with the wrong length");
  check_pattern(target.slice(prefix, size), seed, "a datagram");
}

// The sender's provider and the receiver's.
class DgramPeers : public testing::TestWithParam<Providers> {
 protected:
  Domain sending{find_info(options_for(FI_EP_DGRAM, FI_MSG, std::get<0>(GetParam())))};
  Domain receiving{find_info(options_for(FI_EP_DGRAM, FI_MSG, std::get<1>(GetParam())))};
};

INSTANTIATE_TEST_SUITE_P(Providers, DgramPeers, provider_pairs(), name_of_pair);

TEST_P(DgramPeers, DatagramsOfEachSizeAndRemoteDataArrive) {
  const Buffer target(receiving, room);
  Pair pair(sending, receiving);
  const size_t inject_size = sending.info().tx_attr->inject_size;
  for (const size_t size : {size_t{1}, inject_size, inject_size + 1, size_t{1024}}) {
    pass(pair.client(), pair.server(), size, size);
  }
  Operation arrival;
  pair.server().post_receive(arrival, target.slice());
  check(fi_injectdata(pair.client().get(), "hello", 6, 0x01020304, pair.client().peer()), "fi_injectdata");
  pair.server().complete(arrival, "a datagram");
  EXPECT_EQ(arrival.flags, FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA);
  EXPECT_EQ(arrival.data, 0x01020304U);
  EXPECT_STREQ(target.data() + prefix, "hello");
}

class Dgram : public testing::Test {
 protected:
  Domain domain{find_info(options_for(FI_EP_DGRAM))};
  Buffer buffer{domain, room};
};

TEST_F(Dgram, AnAddressReadsAsOnTheStockProvider) {
  const Domain stock(find_info(options_for(FI_EP_DGRAM, FI_MSG, "verbs")));
  const Address name = Endpoint(domain).name();
  char ours[128];
  char theirs[128];
  size_t lengths[] = {sizeof ours, sizeof theirs};
  EXPECT_STREQ(fi_av_straddr(domain.av(), name.bytes, ours, &lengths[0]),
               fi_av_straddr(stock.av(), name.bytes, theirs, &lengths[1]));
  Address found{.size = sizeof found.bytes};
  check(fi_av_lookup(domain.av(), domain.insert(name), found.bytes, &found.size), "fi_av_lookup");
  EXPECT_EQ(found, name);
}

TEST_F(Dgram, AnIndexThatIsUsedAgainLeadsToItsNewAddress) {
  Pair pair(domain);
  pass(pair.client(), pair.server(), 64, 1);
  fi_addr_t index = pair.client().peer();
  check(fi_av_remove(domain.av(), &index, 1, 0), "fi_av_remove");
  EXPECT_EQ(fi_inject(pair.client().get(), "x", 1, index), -FI_EINVAL);
  Endpoint other(domain);
  ASSERT_EQ(domain.insert(other.name()), index);
  pass(pair.client(), other, 64, 2);
}

TEST_F(Dgram, InjectsAloneKeepFlowingWhenNobodyReceives) {
  Pair pair(domain, {.depth = 8});
  Endpoint& client = pair.client();
  for (int i = 0; i < 100; ++i)
    client.retry("fi_inject", [&] { return fi_inject(client.get(), "x", 1, client.peer()); });
  pass(pair.server(), client, 64, 1);
}

TEST_F(Dgram, BadArgumentsGetTheirErrors) {
  Pair pair(domain);
  Endpoint& client = pair.client();
  const size_t longest = domain.info().ep_attr->max_msg_size;
  EXPECT_EQ(fi_send(client.get(), buffer.data(), longest + 1, buffer.slice().desc, client.peer(), nullptr),
            -FI_EMSGSIZE);
  EXPECT_EQ(fi_inject(client.get(), "x", 1, FI_ADDR_UNSPEC), -FI_EINVAL);
  EXPECT_EQ(fi_connect(client.get(), client.name().bytes, nullptr, 0), -FI_ENOSYS);
  const Address nowhere{};
  fi_addr_t index = 0;
  EXPECT_EQ(fi_av_insert(domain.av(), nowhere.bytes, 1, &index, 0, nullptr), 0);
  EXPECT_EQ(index, FI_ADDR_NOTAVAIL);

  const auto bare = open_endpoint(domain);
  EXPECT_EQ(fi_enable(bare.get()), -FI_ENOAV);
  EXPECT_EQ(fi_inject(bare.get(), "x", 1, client.peer()), -FI_EOPBADSTATE);
  check(fi_ep_bind(bare.get(), &domain.av()->fid, 0), "binding the AV");
  EXPECT_EQ(fi_enable(bare.get()), -FI_ENOCQ);
  pass(client, pair.server(), longest, 1);
}

TEST_F(Dgram, AChildHasANewAddressAndItsOwnCopyOfEachReceive) {
  Operation receive;
  Pair pair(domain);
  pass(pair.client(), pair.server(), 64, 1);
  pair.server().post_receive(receive, buffer.slice());
  const Address parents = pair.server().name();
  const auto deliver = [&](const char* text, fi_addr_t to) {
    check(fi_inject(pair.client().get(), text, std::strlen(text) + 1, to), "fi_inject");
  };
  Child([&](const Channel&) {
    require(pair.server().name() != parents, "the child has its parent's address");
    deliver("child", domain.insert(pair.server().name()));
    pair.server().complete(receive, "the inherited receive");
    require(std::string_view{buffer.data() + prefix} == "child", "the datagram went elsewhere");
    deliver("parent", pair.client().peer());
    pair.client().send(buffer.slice(0, 1));
  }).join();
  pair.server().complete(receive, "the parent's receive");
  EXPECT_STREQ(buffer.data() + prefix, "parent");
}

}  // namespace
}  // namespace msg_test
