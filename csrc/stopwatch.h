// Where the time of a step goes, for benchmarks.
#pragma once

#include "pool.h"

namespace hotcold {

enum class Stage { selection, products, adding_up, mixers, vectors, experts };
constexpr const char* kStageNames[] = {
    "selection", "products", "adding up", "mixers", "norms and activations", "experts"};

// Running totals in nanoseconds, which grow only while the pool is timing.
struct StageTime {
    int64_t wall = 0;
    int64_t busy = 0;  // of all threads together, in tasks that they shared out
};

// Adds the time until its end to a total. Only the pool's caller makes one.
class Stopwatch {
public:
    Stopwatch(const Pool& pool, StageTime& total) : pool_(pool), total_(total) { count(-1); }
    Stopwatch(const Stopwatch&) = delete;
    ~Stopwatch() { count(1); }

private:
    void count(int sign) {
        if (!pool_.timing()) return;
        total_.wall += sign * Pool::now();
        total_.busy += sign * pool_.busy();
    }

    const Pool& pool_;
    StageTime& total_;
};

}  // namespace hotcold
