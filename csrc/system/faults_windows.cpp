// Windows lets nobody shorten a mapped file, but a failing disk, an unplugged drive or a lost share
// makes a read of it raise EXCEPTION_IN_PAGE_ERROR.
#include <windows.h>

#include <mutex>

#include "system/faults.h"

namespace hotcold {
namespace {

std::mutex replacing;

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

bool is_readable(uintptr_t address) {
    MEMORY_BASIC_INFORMATION pages;
    return VirtualQuery(reinterpret_cast<void*>(address), &pages, sizeof pages) &&
           pages.State == MEM_COMMIT && pages.Protect == PAGE_READONLY;
}

// Other threads that read while the addresses are free get an access violation, and wait here.
bool can_read_again(uintptr_t address) {
    GuardedRange* range = guarded_range_at(address);
    if (!range) return false;
    std::lock_guard<std::mutex> lock(replacing);
    if (range->faulted.exchange(true)) return is_readable(address);
    return replace_with_zeros(reinterpret_cast<void*>(range->start.load()), range->bytes);
}

LONG CALLBACK on_exception(EXCEPTION_POINTERS* pointers) {
    const EXCEPTION_RECORD& record = *pointers->ExceptionRecord;
    const bool is_fault = record.ExceptionCode == EXCEPTION_IN_PAGE_ERROR ||
                          record.ExceptionCode == EXCEPTION_ACCESS_VIOLATION;
    if (!is_fault || record.ExceptionInformation[0] != EXCEPTION_READ_FAULT)
        return EXCEPTION_CONTINUE_SEARCH;
    const DWORD saved_error = GetLastError();
    const bool handled = can_read_again(record.ExceptionInformation[1]);
    SetLastError(saved_error);
    return handled ? EXCEPTION_CONTINUE_EXECUTION : EXCEPTION_CONTINUE_SEARCH;
}

}  // namespace

bool install_fault_handler() { return AddVectoredExceptionHandler(/*first=*/1, on_exception); }

}  // namespace hotcold
