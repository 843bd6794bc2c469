// Puts the thread pool through its paces, and prints the name of each check that passes.
// No check depends on speed: a wait ends when its condition holds, and only a fault runs it out.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "pool.h"

namespace hotcold {
namespace {

constexpr auto kPatience = std::chrono::seconds(60);

void require(bool holds, const char* fault) {
    if (holds) return;
    printf("FAILED: %s\n", fault);
    fflush(stdout);
    std::_Exit(1);
}

template <class Condition>
void await(const Condition& holds, const char* fault) {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (!holds()) {
        require(std::chrono::steady_clock::now() < deadline, fault);
        std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
}

void await_sleep(const Pool& pool) {
    await([&] { return pool.asleep() == pool.threads() - 1; }, "an idle worker never sleeps");
}

// No task ends before all have begun, so each needs a thread of its own.
void meet(Pool& pool) {
    std::atomic<int> arrived{0};
    std::vector<int> visits(pool.threads());
    pool.run(pool.threads(), [&](int, int thread) {
        ++visits[thread], ++arrived;
        await([&] { return arrived == pool.threads(); }, "a worker takes no part");
    });
    require(visits == std::vector<int>(pool.threads(), 1), "threads share a number");
}

void sleeping_workers_all_take_part() {
    for (int threads : {2, 3, 8}) {
        Pool pool(threads);
        for (int round = 0; round < 3; ++round) await_sleep(pool), meet(pool);
    }
}

// The pauses straddle the moment at which workers stop spinning, where a wake-up could be lost.
void workers_that_are_falling_asleep_take_part() {
    Pool pool(3);
    for (int pause = 0; pause < 3000; pause += 50) {
        meet(pool);
        std::this_thread::sleep_for(std::chrono::microseconds(pause));
    }
}

// Plain integers pass between the caller and the tasks, so ThreadSanitizer sees any missing order.
void each_task_runs_once_and_its_writes_are_seen() {
    Pool pool(4);
    std::vector<int> runs, by_thread(pool.threads());
    int all = 0;
    for (int job = 0; job < 2000; ++job) {
        const int tasks = job % 23;
        runs.assign(tasks, job);
        if (job % 100 == 0) meet(pool);
        pool.run(tasks, [&](int task, int thread) {
            ++runs[task], ++by_thread[thread];
            if (job % 50 == 0) std::this_thread::yield();
        });
        require(runs == std::vector<int>(tasks, job + 1), "a task did not run exactly once");
        all += tasks;
    }
    require(std::accumulate(by_thread.begin(), by_thread.end(), 0) == all, "a task was lost");
}

void a_pool_stops_whether_it_is_new_busy_or_asleep() {
    for (int round = 0; round < 5; ++round) {
        Pool fresh(3), used(3), sleeping(3);
        await_sleep(sleeping);
        meet(used);
    }
}

}  // namespace
}  // namespace hotcold

int main() {
    using namespace hotcold;
    const auto check = [](void (*run)(), const char* name) { run(), puts(name); };
    check(sleeping_workers_all_take_part, "waking");
    check(workers_that_are_falling_asleep_take_part, "dozing");
    check(each_task_runs_once_and_its_writes_are_seen, "tasks");
    check(a_pool_stops_whether_it_is_new_busy_or_asleep, "stopping");
}
