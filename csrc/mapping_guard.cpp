#include "mapping_guard.h"

#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <cstdint>

namespace hotcold {

// The handler walks a list of these without a lock, so they are reused but never freed.
struct GuardedRange {
    std::atomic<bool> taken{true}, faulted{false};
    std::atomic<uintptr_t> start{0};  // 0 while it guards nothing
    std::atomic<size_t> bytes{0};
    GuardedRange* next = nullptr;
};

namespace {

std::atomic<GuardedRange*> ranges{nullptr};
struct sigaction earlier_action;

bool replace_with_zeros(uintptr_t address) {
    for (GuardedRange* range = ranges; range; range = range->next) {
        const uintptr_t start = range->start;
        const size_t bytes = range->bytes;
        if (!start || address - start >= bytes || start != range->start) continue;
        range->faulted = true;
        const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        return mmap(reinterpret_cast<void*>(start), bytes, PROT_READ, flags, -1, 0) != MAP_FAILED;
    }
    return false;
}

void on_bus_error(int number, siginfo_t* info, void*) {
    const int saved_errno = errno;
    const bool is_fault = info->si_code > 0;  // and not a signal that someone sent
    if (!is_fault || !replace_with_zeros(reinterpret_cast<uintptr_t>(info->si_addr))) {
        // Not ours. The faulting read runs again, and meets whatever handled it before us.
        sigaction(number, &earlier_action, nullptr);
        if (!is_fault) raise(number);
    }
    errno = saved_errno;
}

bool install_handler() {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigemptyset(&action.sa_mask);
    return sigaction(SIGBUS, &action, &earlier_action) == 0;
}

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

MappingGuard::MappingGuard(const void* start, size_t bytes) : range_(take_range()) {
    [[maybe_unused]] static const bool installed = install_handler();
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
