#include "mapping_guard.h"

#include "system/faults.h"

namespace hotcold {
namespace {

std::atomic<GuardedRange*> ranges{nullptr};

GuardedRange* take_range() {
    for (GuardedRange* range = ranges; range; range = range->next)
        if (!range->taken.exchange(true)) return range;
    auto* range = new GuardedRange;
    range->next = ranges;
    while (!ranges.compare_exchange_weak(range->next, range)) {
    }
    return range;
}

}  // namespace

GuardedRange* guarded_range_at(uintptr_t address) {
    for (GuardedRange* range = ranges; range; range = range->next) {
        const uintptr_t start = range->start;
        const size_t bytes = range->bytes;
        if (start && address - start < bytes && start == range->start) return range;
    }
    return nullptr;
}

MappingGuard::MappingGuard(const void* start, size_t bytes) : range_(take_range()) {
    [[maybe_unused]] static const bool installed = install_fault_handler();
    range_->faulted = false;
    range_->bytes = bytes;
    range_->start = reinterpret_cast<uintptr_t>(start);
}

MappingGuard::~MappingGuard() {
    range_->start = 0;
    range_->taken = false;
}

bool MappingGuard::faulted() const { return range_->faulted; }

}  // namespace hotcold
