// SPDX-License-Identifier: BSD-2-Clause
#include <arpa/inet.h>

#include <cstring>

#include "test/device/rdm_fixture.hpp"

namespace rdm_test {
namespace {

sockaddr_in loopback(unsigned host, unsigned port) {
  return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK - 1 + host)}, {}};
}

// Nothing is sent to the loopback addresses that these tests insert.
class Addresses : public RdmTest, public testing::WithParamInterface<fi_av_type> {
 protected:
  std::string text_of(fi_addr_t address) {
    sockaddr_storage found{};
    size_t length = sizeof found;
    if (fi_av_lookup(av, address, &found, &length) != 0) return "absent";
    std::array<char, 100> text{};
    length = text.size();
    return fi_av_straddr(av, &found, text.data(), &length);
  }

  Node& a = add({.av_type = GetParam()});
  fid_av* av = a.domain().av();
};

INSTANTIATE_TEST_SUITE_P(Av, Addresses, testing::Values(FI_AV_MAP, FI_AV_TABLE),
                         [](const auto& test) { return test.param == FI_AV_MAP ? "Map" : "Table"; });

TEST_P(Addresses, GrowAndKeepEveryEntry) {
  std::vector<sockaddr_in> names(3000);
  for (size_t i = 0; i < names.size(); ++i) names[i] = loopback(1, 1 + i);
  std::vector<fi_addr_t> addresses(names.size());
  ASSERT_EQ(fi_av_insert(av, names.data(), 1000, addresses.data(), FI_MORE, nullptr), 1000);
  ASSERT_EQ(fi_av_insert(av, &names[1000], 2000, &addresses[1000], 0, nullptr), 2000);
  for (size_t i = 0; i < names.size(); i += 111) {
    EXPECT_EQ(text_of(addresses[i]), "fi_sockaddr_in://127.0.0.1:" + std::to_string(1 + i));
    EXPECT_TRUE(GetParam() == FI_AV_MAP || addresses[i] == i);
  }
  Node& b = add();
  const fi_addr_t from_b = a.address_of(b);
  exchange(a, b);
  EXPECT_EQ(exchange(b, a).source, from_b);
}

TEST_P(Addresses, ShortBuffersAreToldTheSize) {
  const fi_addr_t self = a.address_of(a);
  fabtests::Address found;
  found.size = 4;
  ASSERT_EQ(fi_av_lookup(av, self, found.bytes, &found.size), 0);
  EXPECT_EQ(found.size, sizeof(sockaddr_in));
  EXPECT_EQ(std::memcmp(found.bytes, a.name().bytes, 4), 0);
  EXPECT_EQ(found.bytes[4], 0);

  std::array<char, 8> text{};
  size_t length = 6;
  EXPECT_STREQ(fi_av_straddr(av, a.name().bytes, text.data(), &length), "fi_so");
  EXPECT_EQ(length, text_of(self).size() + 1);

  length = 0;
  EXPECT_EQ(fi_getname(&a.ep()->fid, nullptr, &length), -FI_ETOOSMALL);
  EXPECT_EQ(length, sizeof(sockaddr_in));
}

TEST_P(Addresses, InsertByName) {
  Node& b = add();
  fi_addr_t address = FI_ADDR_NOTAVAIL;
  ASSERT_EQ(
      fi_av_insertsvc(av, usual_options().source.c_str(), port_of(b.name()).c_str(), &address, 0, nullptr),
      1);
  expect_delivered(a.send(address), b.receive());
  ASSERT_EQ(fi_av_insertsvc(av, "fi_sockaddr_in://127.0.0.1:77", nullptr, &address, 0, nullptr), 1);
  EXPECT_EQ(text_of(address), "fi_sockaddr_in://127.0.0.1:77");

  std::array<fi_addr_t, 4> block{};
  ASSERT_EQ(fi_av_insertsym(av, "127.0.0.8", 2, "5000", 2, block.data(), 0, nullptr), 4);
  EXPECT_EQ(text_of(block[1]), "fi_sockaddr_in://127.0.0.8:5001");
  EXPECT_EQ(text_of(block[2]), "fi_sockaddr_in://127.0.0.9:5000");
}

TEST_P(Addresses, ABadAddressFailsAlone) {
  std::array names{loopback(1, 1), loopback(1, 2), loopback(1, 3)};
  names[1].sin_family = AF_UNIX;
  std::array<fi_addr_t, 3> addresses{};
  std::array<int, 3> errors{-1, 0, -1};
  EXPECT_EQ(fi_av_insert(av, names.data(), 3, addresses.data(), FI_SYNC_ERR, errors.data()), 2);
  EXPECT_TRUE(errors[0] == 0 && errors[1] != 0 && errors[2] == 0);
  EXPECT_EQ(addresses[1], FI_ADDR_NOTAVAIL);
  EXPECT_EQ(text_of(addresses[2]), "fi_sockaddr_in://127.0.0.1:3");
}

TEST_P(Addresses, ARemovedAddressIsForgottenAndItsPlaceReused) {
  Node& b = add();
  Node& c = add();
  fi_addr_t old_b = a.address_of(b);
  a.address_of(a);
  exchange(a, b);
  ASSERT_EQ(fi_av_remove(av, &old_b, 1, 0), 0);
  EXPECT_EQ(text_of(old_b), "absent");
  EXPECT_NE(fi_av_remove(av, &old_b, 1, 0), 0);
  EXPECT_EQ(fi_inject(a.ep(), "", 0, old_b), -FI_EINVAL);
  EXPECT_EQ(exchange(b, a).source, FI_ADDR_NOTAVAIL);

  const fi_addr_t to_c = a.domain().insert(c.name());
  EXPECT_TRUE(GetParam() == FI_AV_MAP || to_c == old_b);
  expect_delivered(a.send(to_c), c.receive());
  Transfer& only_from_c = a.receive({.from = to_c});
  const fi_addr_t new_b = a.domain().insert(b.name());
  EXPECT_EQ(exchange(b, a).source, new_b);
  expect_delivered(a.send(new_b), b.receive());
  expect_delivered(c.send(a), only_from_c);
}

}  // namespace
}  // namespace rdm_test
