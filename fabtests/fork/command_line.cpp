// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/fork/command_line.hpp"

#include <fnmatch.h>
#include <getopt.h>

#include <algorithm>
#include <cstdio>

#include "fabtests/common/failure.hpp"
#include "fabtests/fork/runner.hpp"

namespace fabtests::fork_suite {
namespace {

constexpr long few_forks = 6;
constexpr long many_forks = 500;

enum LongOption { full = 256, exclusive, no_inherit, junit, server };

constexpr option long_options[] = {
    {"help", no_argument, nullptr, 'h'},
    {"list", no_argument, nullptr, 'l'},
    {"full", no_argument, nullptr, full},
    {"exclusive", no_argument, nullptr, exclusive},
    {"no-inherit", no_argument, nullptr, no_inherit},
    {"junit", required_argument, nullptr, junit},
    {"server", no_argument, nullptr, server},
    {},
};

using Patterns = std::vector<std::string>;

bool matches(const std::string& pattern, const Case& candidate) {
  return fnmatch(pattern.c_str(), candidate.name, 0) == 0;
}

bool matches_any(const Patterns& patterns, const Case& candidate) {
  return std::ranges::any_of(patterns,
                             [&](const std::string& pattern) { return matches(pattern, candidate); });
}

const char* known_pattern(const char* pattern) {
  if (std::ranges::none_of(all_cases(), [&](const Case& candidate) { return matches(pattern, candidate); })) {
    fail(std::string("no case is named '") + pattern + "'; --list names them");
  }
  return pattern;
}

std::vector<Case> select_cases(const Context& context, const Patterns& wanted, const Patterns& excluded) {
  const fi_ep_type type = context.options.type;
  const unsigned trait = type == FI_EP_MSG ? on_msg : type == FI_EP_RDM ? on_rdm : on_dgram;
  std::vector<Case> cases = all_cases();
  std::erase_if(cases, [&](const Case& candidate) {
    return (candidate.traits & trait) == 0 || (!context.inherit && (candidate.traits & inherits) != 0) ||
           (!wanted.empty() && !matches_any(wanted, candidate)) || matches_any(excluded, candidate);
  });
  if (cases.empty()) fail(std::string("none of the selected cases applies to -e ") + type_name(type));
  return cases;
}

uint64_t needed_caps(fi_ep_type type) {
  if (type == FI_EP_DGRAM) return FI_MSG;
  return type == FI_EP_RDM ? FI_MSG | FI_RMA | FI_TAGGED : FI_MSG | FI_RMA;
}

}  // namespace

CommandLine parse_command_line(int argc, char** argv) {
  CommandLine line;
  Context& context = line.context;
  Patterns wanted;
  Patterns excluded;
  const std::string letters = std::string(":") + Options::letters + "t:x:T:I:B:P:lh";
  for (int letter = 0; (letter = getopt_long(argc, argv, letters.c_str(), long_options, nullptr)) != -1;) {
    switch (letter) {
      case 't': wanted.emplace_back(known_pattern(optarg)); break;
      case 'x': excluded.emplace_back(known_pattern(optarg)); break;
      case 'T': line.time_limit = parse_number("-T", optarg, 1, 86400); break;
      case 'I': context.forks = parse_number("-I", optarg, 1, 100000); break;
      case 'B':
      case 'P':
        line.port = std::to_string(parse_number(letter == 'B' ? "-B" : "-P", optarg, 1, 65535));
        break;
      case 'l': line.action = CommandLine::Action::list; break;
      case 'h': line.action = CommandLine::Action::help; break;
      case full: context.full = true; break;
      case exclusive: context.exclusive = true; break;
      case no_inherit: context.inherit = false; break;
      case junit: line.junit = optarg; break;
      case server: line.action = CommandLine::Action::serve; break;
      case ':': fail(std::string(argv[optind - 1]) + " needs a value");
      default:
        if (!context.options.parse(letter, optarg)) fail(std::string("unknown option ") + argv[optind - 1]);
    }
  }
  if (optind < argc && line.action == CommandLine::Action::run) line.server_host = argv[optind++];
  if (optind < argc) fail(std::string("unexpected argument '") + argv[optind] + "'");

  if (context.forks == 0) context.forks = context.full ? many_forks : few_forks;
  context.options.caps = needed_caps(context.options.type);
  line.cases = select_cases(context, wanted, excluded);
  return line;
}

void print_help() {
  std::printf(
      "Usage: fi_forkverbs_fork [OPTIONS]            run the suite on this host\n"
      "       fi_forkverbs_fork [OPTIONS] --server   be the peer of one run on another host\n"
      "       fi_forkverbs_fork [OPTIONS] ADDRESS    run the suite against that peer\n"
      "\n"
      "Checks what fork() does to a libfabric provider, in the parent and in the child.\n"
      "\n"
      "%s"
      "  -t PATTERN         run only these cases, such as 'memory/*'; may be repeated\n"
      "  -x PATTERN         leave out these cases; may be repeated\n"
      "  -l, --list         describe the selected cases\n"
      "  -T SECONDS         time limit of each case (default: %ld)\n"
      "  -I FORKS           forks in thread/stress (default: %ld; with --full: %ld)\n"
      "  -B PORT, -P PORT   TCP port on which the two hosts meet (default: %s)\n"
      "  --full             large sizes and many repeats\n"
      "  --exclusive        nothing else on this host uses RDMA: check the kernel's counts too\n"
      "  --no-inherit       use no inherited endpoint, for layered providers such as ofi_rxm\n"
      "  --junit FILE       write JUnit XML too; '-' is standard output\n"
      "  -h, --help         show this text\n"
      "\n"
      "Exit status: 0 if no case failed, 1 if one did, 2 if the suite could not run.\n",
      Options::help, CommandLine().time_limit, few_forks, many_forks, CommandLine().port.c_str());
}

}  // namespace fabtests::fork_suite
