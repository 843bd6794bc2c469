// Reading a mapped file beyond its end, or from a failing disk, is a fault that ends the process.
// Inside a guarded mapping, such a read gives zeros instead and leaves a mark.
#pragma once

#include <cstddef>

namespace hotcold {

struct GuardedRange;

class MappingGuard {
public:
    // A whole read-only mapping, which must outlive the guard.
    MappingGuard(const void* start, size_t bytes);
    MappingGuard(const MappingGuard&) = delete;
    ~MappingGuard();

    // Whether a read has failed. All of the mapping is zeros from then on.
    bool faulted() const;

private:
    GuardedRange* range_;
};

}  // namespace hotcold
