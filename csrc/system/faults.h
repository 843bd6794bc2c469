// What MappingGuard shares with each operating system's handler of failed reads.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace hotcold {

// The handler walks a list of these without a lock, so they are reused but never freed.
struct GuardedRange {
    std::atomic<bool> taken{true}, faulted{false};
    std::atomic<uintptr_t> start{0};  // 0 while it guards nothing
    std::atomic<size_t> bytes{0};
    GuardedRange* next = nullptr;
};

// Null if no guard covers the address. Safe to call in a signal handler.
GuardedRange* guarded_range_at(uintptr_t address);

// From now on, a failed read in a guarded range marks it as faulted and replaces it with zeros.
bool install_fault_handler();

}  // namespace hotcold
