// The prefetch ring: streams items through one buffer, ahead of the arithmetic that needs them.
#pragma once

#include <deque>
#include <optional>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "io_queue.h"

namespace outsize {

constexpr int64_t kAnywhere = -1;

// Reads the items of an access trace in order, as far ahead as there is room. An Item has `==`, a
// `hash`, a `size`, and a `place` in the buffer or kAnywhere. One thread may use it at a time.
template <class Item>
class Ring {
 public:
  Ring(uintptr_t address, int64_t size) : address_(address), size_(size) {}
  Ring(const Ring&) = delete;
  virtual ~Ring() = default;

  // Drops whatever is held or on its way, for a new trace. Reading starts with the next `take`.
  void restart() {
    recall();
    for (auto& [item, slot] : held_) slot->transfer->abandon();  // Its wait may have been cut off.
    for (auto& [item, slot] : held_) slot->release();
    held_.clear();
    next_.clear();
  }

  // Also waits for writes, so that the buffer can be handed back.
  void drain() {
    restart();
    for (; !slots_.empty(); slots_.pop_back()) {
      if (slots_.back().transfer) slots_.back().transfer->abandon();
    }
  }

  // The item that it expects to be taken next, if any.
  const Item* upcoming() { return coming_.empty() ? peek() : &first_coming().item; }

  // Whether the item is on its way, with none still held.
  bool awaits(const Item& item) {
    return held_.empty() && (coming_.contains(item) || is_next(item));
  }

  // Waits for an item, and passes over any before it. Its address is good until `release`.
  uintptr_t take(const Item& item) {
    if (!coming_.contains(item)) fetch_now(item);
    while (first_coming().item != item) {
      Slot& skipped = first_coming();
      skipped.transfer->abandon();
      skipped.release();
      coming_.erase(skipped.item);
    }
    Slot& slot = first_coming();
    held_.insert(coming_.extract(item));
    read_ahead();
    await(*slot.transfer);
    return address_ + slot.start;
  }

  // The item's room stays its own until `write` is done.
  void release(const Item& item, std::shared_ptr<Transfer> write = nullptr) {
    held_.at(item)->release(std::move(write));
    held_.erase(item);
    read_ahead();
  }

 protected:
  virtual std::optional<Item> next_in_trace() = 0;
  virtual std::shared_ptr<Transfer> fetch(const Item& item, uintptr_t address) = 0;

  const uintptr_t address_;
  const int64_t size_;

 private:
  struct Slot {
    Item item;
    int64_t start;
    std::shared_ptr<Transfer> transfer;  // The read, and after release perhaps a write.
    bool released = false;

    void release(std::shared_ptr<Transfer> write = nullptr) {
      transfer = std::move(write);
      released = true;
    }
  };
  struct Hash {
    size_t operator()(const Item& item) const { return item.hash; }
  };

  const Item* peek() {
    if (next_.empty()) {
      if (std::optional<Item> item = next_in_trace()) next_.push_back(*item);
    }
    return next_.empty() ? nullptr : &next_.front();
  }

  bool is_next(const Item& item) { return peek() && *peek() == item; }

  Slot& first_coming() { return slots_[slots_.size() - coming_.size()]; }

  // Takes back all that is on its way, and gives those items, the last first.
  std::vector<Item> recall() {
    std::vector<Item> items;
    for (; !coming_.empty(); slots_.pop_back()) {
      slots_.back().transfer->abandon();
      items.push_back(slots_.back().item);
      coming_.erase(items.back());
    }
    return items;
  }

  void fetch_now(const Item& item) {
    const bool in_turn = is_next(item);
    const std::vector<Item> recalled = recall();
    if (!in_turn) {  // The trace carries on after it.
      for (const Item& later : recalled) next_.push_front(later);
      next_.push_front(item);
    }
    for (read_ahead(); !coming_.contains(item); read_ahead()) {
      if (slots_.empty() || !slots_.front().released) {
        throw std::length_error("more is held than the ring has room for");
      }
      await(*slots_.front().transfer, "wait:room");
    }
  }

  void read_ahead() {
    while (!slots_.empty() && slots_.front().released) {
      const std::shared_ptr<Transfer> write = slots_.front().transfer;
      if (write && !write->done()) break;
      slots_.pop_front();
      if (write) write->wait();  // It may have failed.
    }
    // An item's next visit waits for its present one, which may change it.
    for (const Item* item; (item = peek()) && !coming_.contains(*item) && !held_.contains(*item);) {
      const std::optional<int64_t> start = room_for(*item);
      if (!start) return;
      slots_.push_back({*item, *start, fetch(*item, address_ + *start)});
      coming_.emplace(*item, &slots_.back());
      next_.pop_front();
    }
  }

  std::optional<int64_t> room_for(const Item& item) const {
    const int64_t oldest = slots_.empty() ? 0 : slots_.front().start;
    const int64_t end = slots_.empty() ? 0 : slots_.back().start + slots_.back().item.size;
    int64_t start = item.place;
    if (start == kAnywhere) start = end + item.size <= size_ ? end : 0;
    const bool after_newest = start >= end, before_oldest = start + item.size <= oldest;
    const bool wrapped = !slots_.empty() && end <= oldest;
    const bool is_free = wrapped ? after_newest && before_oldest : after_newest || before_oldest;
    return is_free && start + item.size <= size_ ? std::optional(start) : std::nullopt;
  }

  std::deque<Slot> slots_;  // Oldest first, which is how room is freed. Those coming are the last.
  std::unordered_map<Item, Slot*, Hash> coming_, held_;
  std::deque<Item> next_;  // These come before the rest of the trace.
};

}  // namespace outsize
