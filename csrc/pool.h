// A persistent thread pool. Threads claim tasks as they come free, and a job ends when its tasks
// do, so a thread that the system has not scheduled holds nobody up.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace hotcold {

class Pool {
public:
    explicit Pool(int threads);
    ~Pool();

    int threads() const { return threads_; }
    // Workers that have stopped spinning, and wait to be woken.
    int asleep() const { return asleep_; }

    // While timing, `busy` adds up the nanoseconds that all threads spend in tasks. A job's only
    // task does not count, since more threads would not shorten it.
    void set_timing(bool on) { timing_ = on; }
    bool timing() const { return timing_; }
    int64_t busy() const;
    static int64_t now();

    // Calls body(task, thread) for each task below `tasks`, the caller being thread 0.
    // One caller at a time; body must not throw.
    template <class Body>
    void run(int tasks, const Body& body) {
        if (tasks == 1) return body(0, 0);
        dispatch(tasks, &body, [](const void* job, int task, int thread) {
            (*static_cast<const Body*>(job))(task, thread);
        });
    }

private:
    using Call = void (*)(const void* job, int task, int thread);

    struct Sleepers {
        std::mutex mutex;
        std::condition_variable wake;
        std::vector<std::thread> workers;
    };

    struct alignas(64) Busy {
        int64_t nanoseconds = 0;
    };

    void dispatch(int tasks, const void* job, Call call);
    bool run_one(int thread);
    void work(int thread);
    void stop();

    const int threads_;
    const int process_;  // a forked child has none of the workers and runs every task itself
    std::unique_ptr<Sleepers> sleepers_;
    std::vector<Busy> busy_;  // by thread
    bool timing_ = false;
    std::atomic<int> asleep_{0};
    std::atomic<bool> stopping_{false};

    // The job's fields are read only after a task is claimed, and so stay still meanwhile.
    alignas(64) std::atomic<int> unclaimed_{0};
    int tasks_ = 0;
    const void* job_ = nullptr;
    Call call_ = nullptr;
    alignas(64) std::atomic<int> unfinished_{0};
};

}  // namespace hotcold
