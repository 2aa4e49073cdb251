// SPDX-License-Identifier: BSD-2-Clause
#include "provider/parameters.hpp"

#include <map>

#include "provider/provider.hpp"
#include "provider/rxm_name.hpp"
#include "test/unit/discovery_fixture.hpp"

namespace forkverbs::provider {
namespace {

ReadSettings read(const std::map<std::string, std::string>& variables) {
  return read_settings([&](const char* name) {
    const auto found = variables.find(name);
    return Variable{name, found == variables.end() ? nullptr : found->second.c_str()};
  });
}

Settings read_with(const char* variable, const char* value) {
  setenv(variable, value, 1);
  const Settings values = read({}).values;
  unsetenv(variable);
  return values;
}

TEST(Parameters, GoodValuesAreTakenInSilence) {
  const ReadSettings good = read({{"fork_mode", "MADVISE"},
                                  {"iface", "ib0,ib1"},
                                  {"tx_size", "0x10"},
                                  {"rx_size", ""},
                                  {"min_rnr_timer", "31"},
                                  {"inline_size", "0"},
                                  {"fork_copy_limit", "3G"}});
  EXPECT_TRUE(good.warnings.empty());
  EXPECT_EQ(good.values.fork_mode, ForkMode::madvise);
  EXPECT_STREQ(good.values.interface.data(), "ib0,ib1");
  EXPECT_EQ(good.values.tx_size, 16U);
  EXPECT_EQ(good.values.rx_size, Settings{}.rx_size);
  EXPECT_EQ(good.values.min_rnr_timer, 31U);
  EXPECT_EQ(good.values.inline_size, 0U);
  EXPECT_EQ(good.values.fork_copy_limit, size_t{3} << 30);
}

TEST(Parameters, AForkHasNoCopyLimitByDefault) {
  EXPECT_EQ(read({}).values.fork_copy_limit, SIZE_MAX);
}

TEST(Parameters, ABadNumberNamesTheSettingTheRangeAndTheDefault) {
  for (const std::string value : {"32", "-1", "ten", "1.5", "1 ", "K", "1K", "0x", "99999999999999999999"}) {
    const ReadSettings bad = read({{"min_rnr_timer", value}});
    EXPECT_EQ(bad.values.min_rnr_timer, 12U);
    ASSERT_EQ(bad.warnings.size(), 1U) << value;
    EXPECT_EQ(bad.warnings[0],
              "min_rnr_timer=" + value + " is not valid: it takes 0 to 31; using the default, 12");
  }
  EXPECT_EQ(read({{"tx_size", "0"}, {"fork_copy_limit", "17179869184G"}}).warnings.size(), 2U);
}

TEST(Parameters, BadWordsAreExplainedToo) {
  const ReadSettings bad = read({{"fork_mode", "safe"}, {"device_name", std::string(300, 'x')}});
  ASSERT_EQ(bad.warnings.size(), 2U);
  EXPECT_TRUE(mentions(bad.warnings[0], "auto, madvise or none"));
  EXPECT_EQ(bad.values.fork_mode, ForkMode::automatic);
  EXPECT_STREQ(bad.values.device_name.data(), "");
}

TEST(Parameters, LibfabricsCacheSettingsKeepTheirMeaning) {
  EXPECT_FALSE(read_with("FI_MR_CACHE_MAX_COUNT", "0").cache_enabled);
  EXPECT_FALSE(read_with("FI_MR_CACHE_MONITOR", "disabled").cache_enabled);
  EXPECT_TRUE(read_with("FI_MR_CACHE_MONITOR", "memhooks").cache_enabled);
  EXPECT_EQ(read_with("FI_MR_CACHE_MAX_COUNT", "7").cache_max_count, 7U);
  EXPECT_EQ(read_with("FI_MR_CACHE_MAX_SIZE", "4096").cache_max_size, 4096U);
  EXPECT_EQ(read_with("FI_MR_CACHE_MAX_SIZE", "0").cache_max_size, Settings{}.cache_max_size);
}

TEST(Parameters, TheLimitsOfOfiRxmAreDerivedAsItDerivesThem) {
  const auto limits = [](const char* variable, const char* value) {
    const Settings values = read_with(variable, value);
    return std::array{values.rxm_eager_limit, values.rxm_sar_limit};
  };
  using Limits = std::array<size_t, 2>;
  EXPECT_EQ(limits("FI_OFI_RXM_EAGER_LIMIT", "32768"), (Limits{16384, 131072}));
  EXPECT_EQ(limits("FI_OFI_RXM_BUFFER_SIZE", "0x1000"), (Limits{4096, 32768}));
  EXPECT_EQ(limits("FI_OFI_RXM_BUFFER_SIZE", "65535"), (Limits{65535, 524280}));
  EXPECT_EQ(limits("FI_OFI_RXM_BUFFER_SIZE", "65536"), (Limits{65536, 65536}));
  EXPECT_EQ(limits("FI_OFI_RXM_BUFFER_SIZE", "512K"), (Limits{512, 4096}));
  EXPECT_EQ(limits("FI_OFI_RXM_BUFFER_SIZE", ""), (Limits{104, 832}));
  EXPECT_EQ(limits("FI_OFI_RXM_BUFFER_SIZE", "-1"), (Limits{INT32_MAX, INT32_MAX}));
  EXPECT_EQ(limits("FI_OFI_RXM_SAR_LIMIT", "0"), (Limits{16384, 16384}));
  EXPECT_EQ(limits("FI_OFI_RXM_SAR_LIMIT", "1000000"), (Limits{16384, 1000000}));
  EXPECT_TRUE(read_with("FI_OFI_RXM_USE_RNDV_WRITE", "Yes").rxm_rendezvous_writes);
  EXPECT_FALSE(read_with("FI_OFI_RXM_USE_RNDV_WRITE", "2").rxm_rendezvous_writes);
}

TEST(Parameters, ABadSettingOfOfiRxmSaysWhatItWasTakenFor) {
  setenv("FI_OFI_RXM_BUFFER_SIZE", "512K", 1);
  const ReadSettings bad = read({});
  unsetenv("FI_OFI_RXM_BUFFER_SIZE");
  ASSERT_EQ(bad.warnings.size(), 1U);
  EXPECT_TRUE(mentions(bad.warnings[0], "FI_OFI_RXM_BUFFER_SIZE=512K is not valid"));
  EXPECT_TRUE(mentions(bad.warnings[0], "with no unit; using 512"));
}

TEST(ProviderFilter, ACoreIsLeftOutAsLibfabricLeavesItOut) {
  for (const char* filter : {"tcp", "tcp;ofi_rxm", "ofi_rxm", "^tcp,Verbs"})
    EXPECT_TRUE(leaves_out(filter, "verbs")) << filter;
  for (const char* filter : {"", "verbs", "tcp,verbs;ofi_rxm", "^tcp", "^verbs;ofi_rxd"})
    EXPECT_FALSE(leaves_out(filter, "verbs")) << filter;
}

TEST(ProviderFilter, AHintNamesTheCoresUnderOfiRxm) {
  for (const char* hint : {"", "ofi_rxm", "^ofi_rxd", "ofi_rxm;^tcp"})
    EXPECT_EQ(cores_in(hint), Cores{}) << hint;
  for (const char* hint : {"verbs", "VERBS;ofi_rxm", "ofi_rxm;verbs", "verbs;ofi_rxm;^ofi_mrail"})
    EXPECT_EQ(cores_in(hint), Cores{.others = false}) << hint;
  for (const char* hint : {"tcp;ofi_rxm", "forkverbs;ofi_rxm", "ofi_rxm;^verbs"})
    EXPECT_EQ(cores_in(hint), Cores{.verbs = false}) << hint;
}

TEST(ProviderFilter, LayeringIsAskedForOnlyByOurOwnLayeredName) {
  EXPECT_TRUE(asks_for("tcp,ForkVerbs", "forkverbs"));
  EXPECT_FALSE(asks_for("forkverbs", "verbs"));
  EXPECT_FALSE(asks_for("^tcp,forkverbs", "forkverbs"));
  EXPECT_TRUE(asks_for_layering("shm,forkverbs;ofi_rxm", "forkverbs"));
  for (const char* filter : {"", "forkverbs", "tcp;ofi_rxm,forkverbs", "^forkverbs;ofi_rxm"}) {
    EXPECT_FALSE(asks_for_layering(filter, "forkverbs")) << filter;
  }
}

}  // namespace
}  // namespace forkverbs::provider
