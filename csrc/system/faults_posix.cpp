// On Linux and macOS, a failed read of a mapped file raises SIGBUS.
#include <signal.h>
#include <sys/mman.h>

#include <cerrno>

#include "system/faults.h"

namespace hotcold {
namespace {

struct sigaction earlier_action;

bool replace_with_zeros(uintptr_t address) {
    GuardedRange* range = guarded_range_at(address);
    if (!range) return false;
    range->faulted = true;
    void* start = reinterpret_cast<void*>(range->start.load());
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    return mmap(start, range->bytes, PROT_READ, flags, -1, 0) != MAP_FAILED;
}

void on_bus_error(int number, siginfo_t* info, void*) {
    const int saved_errno = errno;
    // And not a signal that someone sent, whose code is positive too on macOS.
    const bool is_fault =
        info->si_code > 0 && info->si_code != SI_USER && info->si_code != SI_QUEUE;
    if (!is_fault || !replace_with_zeros(reinterpret_cast<uintptr_t>(info->si_addr))) {
        // Not ours. The faulting read runs again, and meets whatever handled it before us.
        sigaction(number, &earlier_action, nullptr);
        if (!is_fault) raise(number);
    }
    errno = saved_errno;
}

}  // namespace

bool install_fault_handler() {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigemptyset(&action.sa_mask);
    return sigaction(SIGBUS, &action, &earlier_action) == 0;
}

}  // namespace hotcold
