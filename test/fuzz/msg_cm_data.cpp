// SPDX-License-Identifier: BSD-2-Clause
// The private data of a MSG endpoint's connection messages.
#include <algorithm>

#include "msg/cm_data.hpp"
#include "test/fuzz/support.hpp"

using fuzz::insist;
using namespace forkverbs::msg;

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const Bytes message = std::as_bytes(std::span{data, size});
  for (const Bytes part :
       {decode_answer(message), decode_request(message, AF_INET), decode_request(message, AF_IB)}) {
    insist(part.size() <= max_cm_data && fuzz::lies_within(part, message));
    const CmMessage again = encode_answer(part);
    const Bytes decoded = decode_answer({again.data(), again.size()});
    insist(std::equal(part.begin(), part.end(), decoded.begin(), decoded.end()));
  }
  return 0;
}
