// SPDX-License-Identifier: BSD-2-Clause
// How the NIC learns of work. It watches the UARs, and when one is written it reads the doorbell records.
#include <rdma/ib_user_verbs.h>

#include <atomic>
#include <cinttypes>

#include "test/mlx5/nic/queue_pair.hpp"

namespace connectx {
namespace {

std::set<Context*> contexts;
uint32_t last_serial = 0;

std::byte* uar_pages = nullptr;
uint32_t uar_page_count = 0;
Numbers uar_numbers{1};

size_t page_size() {
  return static_cast<size_t>(getpagesize());
}

}  // namespace

Activity activity;

Activity take_activity() {
  uint64_t bit = 1;
  for (const Context* context : contexts) {
    for (CompletionQueue* cq : context->cqs) cq->note_activity(std::exchange(bit, bit << 1));
  }
  return std::exchange(activity, {});
}

Traced::Traced(const char* kind, pid_t creator, uint32_t context, uint64_t buffer, uint64_t doorbell)
    : kind_(kind), serial_(++last_serial) {
  trace("create kind=%s object=%u pid=%d context=%u buffer=%#" PRIx64 " doorbell=%#" PRIx64, kind, serial_,
        creator, context, buffer, doorbell);
}

Traced::~Traced() {
  trace("destroy kind=%s object=%u pid=%d", kind_, serial_, destroyer_);
}

void Uar::map_registers(std::byte* registers, uint32_t page_count) {
  uar_pages = registers;
  uar_page_count = page_count;
}

Uar::Uar() : page_(uar_numbers.take()) {
  if (page_ < uar_page_count) return;
  uar_numbers.give_back(page_);
  throw Refusal{ENOMEM};
}

Uar::~Uar() {
  uar_numbers.give_back(page_);
}

bool Uar::take_rings() const {
  const auto take = [&](size_t offset) {
    const std::atomic_ref word{*reinterpret_cast<uint64_t*>(uar_pages + page_ * page_size() + offset)};
    return word != 0 && word.exchange(0) != 0;
  };
  bool rung = take(MLX5_CQ_DOORBELL);
  // There are four BlueFlame registers, each of two halves.
  for (size_t offset = 0x800; offset < 0x1000; offset += 0x100) {
    if (!take(offset)) continue;
    rung = true;
    ++activity.doorbells;
  }
  return rung;
}

DoorbellRecord::DoorbellRecord(std::shared_ptr<DoorbellPage> page, uint64_t address)
    : page_(std::move(page)), index_(address % page_size() / sizeof(uint32_t)) {
  fetch();
}

void DoorbellRecord::fetch() {
  page_->pages->read(index_ * sizeof(uint32_t), std::as_writable_bytes(std::span{&page_->words[index_], 2}));
}

void DoorbellRecord::overwrite(size_t which, uint32_t value) {
  page_->pages->write((index_ + which) * sizeof value,
                      bytes_of(page_->words[index_ + which] = htobe32(value)));
}

const std::set<Context*>& Context::all() {
  return contexts;
}

Context::Context(pid_t opener, std::shared_ptr<EventFile> events)
    : traced_("context", opener, 0), events_(std::move(events)) {
  contexts.insert(this);
}

Context::~Context() {
  contexts.erase(this);
}

void Context::raise(ibv_event_type type, uint64_t element) const {
  trace("async-event context=%u type=%d", serial(), type);
  events_->push(const_bytes_of(ib_uverbs_async_event_desc{element, type}));
}

DoorbellRecord Context::find_record(Caller& caller, uint64_t address) {
  require(address % 8 == 0, EINVAL);
  const uint64_t start = address - address % page_size();
  for (const auto& known : doorbell_pages_) {
    const auto page = known.lock();
    if (page && page->pages->address() == start && &page->pages->process() == &caller.process())
      return {page, address};
  }
  const auto page = std::make_shared<DoorbellPage>(DoorbellPage{caller.pin(start, page_size(), true)});
  page->words.resize(page_size() / sizeof(uint32_t));
  doorbell_pages_.push_back(page);
  return {page, address};
}

void Context::fetch_records() {
  doorbell_pages_.remove_if([](const auto& page) { return page.expired(); });
  for (const auto& known : doorbell_pages_) {
    const auto page = known.lock();
    page->pages->read(0, std::as_writable_bytes(std::span{page->words}));
  }
}

bool Context::step(Clock::time_point& next) {
  bool worked = false;
  for (const Uar* uar : uars) worked |= uar->take_rings();
  if (worked) {
    fetch_records();
    for (CompletionQueue* cq : cqs) cq->notify_if_armed();
    for (QueuePair* qp : qps) qp->hear_doorbell();
  }
  const Clock::time_point now = Clock::now();
  for (QueuePair* qp : qps) worked |= qp->step(now, next);
  return worked;
}

void EventSource::raise(ibv_event_type type) {
  ++raised_;
  context_.raise(type, user_handle_);
}

uint32_t EventSource::settle_events() {
  return raised_ == 0
             ? 0
             : raised_ - context_.events().withdraw(user_handle_, sizeof(ib_uverbs_async_event_desc));
}

}  // namespace connectx
