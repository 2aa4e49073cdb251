// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/benchmarks/command_line.hpp"

int main(int argc, char** argv) {
  using namespace fabtests::bench;
  const auto open = [](Meter& meter, const fabtests::Options& options,
                       const Setup& setup) -> std::unique_ptr<Transport> {
    if (options.provider == "raw") return open_raw_verbs(meter, options.source, setup.memory);
    return std::make_unique<FabricTransport>(meter, options, setup);
  };
  return run_command_line(argc, argv, open);
}
