// SPDX-License-Identifier: BSD-2-Clause
#include "provider/parameters.hpp"

#include <map>

#include "provider/provider.hpp"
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
