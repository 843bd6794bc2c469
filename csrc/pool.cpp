#include "pool.h"

#include <unistd.h>

#include <chrono>

namespace hotcold {
namespace {

using Clock = std::chrono::steady_clock;

// Waits within a layer are shorter than this. Yielding sooner would hand a busy neighbour a whole
// time slice at every operator.
constexpr auto kSpin = std::chrono::microseconds(100);
// Longer than the sampling between two tokens.
constexpr auto kStayAwake = std::chrono::milliseconds(2);

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

// Spins, then yields, until ready() holds or `limit` has passed.
template <class Ready>
bool wait_for(Clock::duration limit, const Ready& ready) {
    if (ready()) return true;
    const auto start = Clock::now();
    for (;;) {
        for (int i = 0; i < 32; ++i) {
            if (ready()) return true;
            relax();
        }
        const auto waited = Clock::now() - start;
        if (waited > limit) return false;
        if (waited > kSpin) std::this_thread::yield();
    }
}

}  // namespace

Pool::Pool(int threads)
    : threads_(threads), process_(getpid()), sleepers_(new Sleepers), busy_(threads) {
    try {
        for (int i = 1; i < threads; ++i) sleepers_->workers.emplace_back([this, i] { work(i); });
    } catch (...) {
        stop();
        throw;
    }
}

Pool::~Pool() {
    if (getpid() == process_) {
        stop();
    } else {
        sleepers_.release();  // destroying them would wait for the parent's threads
    }
}

int64_t Pool::busy() const {
    int64_t total = 0;
    for (const Busy& thread : busy_) total += thread.nanoseconds;
    return total;
}

int64_t Pool::now() { return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count(); }

void Pool::stop() {
    {
        std::lock_guard<std::mutex> lock(sleepers_->mutex);
        stopping_ = true;
    }
    sleepers_->wake.notify_all();
    for (auto& worker : sleepers_->workers) worker.join();
}

void Pool::dispatch(int tasks, const void* job, Call call) {
    tasks_ = tasks;
    job_ = job;
    call_ = call;
    unfinished_.store(tasks, std::memory_order_relaxed);
    unclaimed_ = tasks;
    if (asleep_ > 0 && getpid() == process_) {
        std::lock_guard<std::mutex> lock(sleepers_->mutex);
        sleepers_->wake.notify_all();
    }
    while (run_one(0)) {
    }
    wait_for(Clock::duration::max(), [this] { return unfinished_ == 0; });
}

bool Pool::run_one(int thread) {
    int left = unclaimed_;
    do {
        if (left == 0) return false;
    } while (!unclaimed_.compare_exchange_weak(left, left - 1));
    const int64_t start = timing_ ? now() : 0;
    call_(job_, tasks_ - left, thread);
    if (timing_) busy_[thread].nanoseconds += now() - start;
    --unfinished_;
    return true;
}

void Pool::work(int thread) {
    const auto needed = [this] { return unclaimed_ > 0 || stopping_; };
    while (!stopping_) {
        while (run_one(thread)) {
        }
        if (wait_for(kStayAwake, needed)) continue;
        std::unique_lock<std::mutex> lock(sleepers_->mutex);
        ++asleep_;
        sleepers_->wake.wait(lock, needed);
        --asleep_;
    }
}

}  // namespace hotcold
