// Windows lets nobody shorten a mapped file, but a failing disk, an unplugged drive or a lost share
// makes a read of it raise EXCEPTION_IN_PAGE_ERROR. A vectored handler must not take a lock or use
// the heap, which the interrupted code may hold.
#include <windows.h>

#include "system/faults.h"

namespace hotcold {
namespace {

// No call swaps one view for another, so the addresses are free for a moment. If another thread
// allocates them meanwhile, or the paging file cannot back the zeros, this fails, and the process
// ends as it would without a guard. The zeros are a view too, since their owner will unmap them.
bool replace_with_zeros(void* start, uint64_t bytes) {
    const HANDLE zeros = CreateFileMappingW(INVALID_HANDLE_VALUE, nullptr, PAGE_READWRITE,
                                            DWORD(bytes >> 32), DWORD(bytes), nullptr);
    if (!zeros) return false;
    const bool replaced =
        UnmapViewOfFile(start) && MapViewOfFileEx(zeros, FILE_MAP_READ, 0, 0, bytes, start);
    CloseHandle(zeros);  // the view keeps them
    return replaced;
}

// The first thread to fail replaces the view. The others keep trying until it has.
bool should_read_again(uintptr_t address) {
    GuardedRange* range = guarded_range_at(address);
    if (!range) return false;
    if (range->faulted.exchange(true)) return true;
    if (replace_with_zeros(reinterpret_cast<void*>(range->start.load()), range->bytes)) return true;
    range->start = 0;
    return false;
}

LONG CALLBACK on_exception(EXCEPTION_POINTERS* pointers) {
    const EXCEPTION_RECORD& record = *pointers->ExceptionRecord;
    // A read while the addresses are free is an access violation.
    const bool is_fault = record.ExceptionCode == EXCEPTION_IN_PAGE_ERROR ||
                          record.ExceptionCode == EXCEPTION_ACCESS_VIOLATION;
    if (!is_fault || record.ExceptionInformation[0] != EXCEPTION_READ_FAULT)
        return EXCEPTION_CONTINUE_SEARCH;
    const DWORD saved_error = GetLastError();
    const bool handled = should_read_again(record.ExceptionInformation[1]);
    SetLastError(saved_error);
    return handled ? EXCEPTION_CONTINUE_EXECUTION : EXCEPTION_CONTINUE_SEARCH;
}

}  // namespace

bool install_fault_handler() { return AddVectoredExceptionHandler(/*first=*/1, on_exception); }

}  // namespace hotcold
