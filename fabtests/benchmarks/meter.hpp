// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

namespace fabtests::bench {

// Counts something, such as instructions, inside chosen calls of this thread. The base counts nothing.
class Meter {
 public:
  // Leaves calls out of the count for as long as it lives.
  class Pause {
   public:
    explicit Pause(Meter& meter) : meter_(meter), was_running_(meter.running_) { meter.running_ = false; }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause() { meter_.running_ = was_running_; }

   private:
    Meter& meter_;
    bool was_running_;
  };

  virtual ~Meter() = default;

  template <class Call>
  auto count(Call call) {
    enter();
    const auto result = call();
    leave();
    return result;
  }

  // Until this, count() only makes the call.
  void start();
  // The total since start(), less the meter's own share. `label` names the profile, if there is one.
  double stop(const std::string& label);

  // What else callgrind counted with the latest total: "copies", which are the instructions in memcpy and
  // memmove, and if it was asked to, "locked" instructions and cache "lines".
  const std::map<std::string, double>& details() const { return details_; }
  // Empties the simulated data cache, so that each line that is touched from now on misses once.
  virtual void flush_cache() {}

  // Brackets a long set-up that should run as fast as the meter allows.
  virtual void set_hurried(bool /*hurried*/) {}

  // Tells a pattern's figure from the one in instructions.
  virtual std::string figure_suffix() const { return ""; }

 protected:
  bool is_running() const { return running_; }

  std::map<std::string, double> details_;

 private:
  virtual void open() {}
  virtual void close() {}
  // Returns the total, and clears it.
  virtual uint64_t take(const std::string& /*label*/) { return 0; }

  [[gnu::noinline]] void enter();
  [[gnu::noinline]] void leave();

  bool running_ = false;
  uint64_t calls_ = 0;
  double overhead_ = -1;
};

// Instructions, for a process under `callgrind --collect-atstart=no --compress-strings=no
// --callgrind-out-file=FOLDER/%p`.
// Each total leaves its profile in FOLDER/LABEL.callgrind.
std::unique_ptr<Meter> make_callgrind_meter(const std::string& folder);

}  // namespace fabtests::bench
