// An expert's matrices are small, so a thread takes a whole one, with all the tokens that
// picked it. Its rows are read once, and no thread waits for another until all experts are done.
#include "experts.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <new>
#include <stdexcept>
#include <thread>

#include "rounded.h"

namespace hotcold {
namespace {

constexpr int kTaskTokens = 132;  // as many as the matrix product takes in one pass over the rows
// From this many weights on, an expert repays the rounds of the pool that sharing it takes.
constexpr int64_t kLargeExpert = 1 << 24;

// Up to this many picks, an expert's two matrices are a task each, so that threads finish together.
constexpr size_t kFewPicks = 32;

// Marks the experts of all but the best groups as taken. A group is worth the sum of its two best
// scores, with their preferences, and of equals the first is kept. `worths` is scratch.
void keep_groups(const Router& router, const float* scores, float* worths, float* ranks) {
    const int size = router.rows->count / router.groups;
    for (int g = 0; g < router.groups; ++g) {
        float best = -INFINITY, second = -INFINITY;
        for (int e = g * size; e < (g + 1) * size; ++e) {
            const float score = router.preference ? ranks[e] : scores[e];
            if (score > second) second = std::min(best, score), best = std::max(best, score);
        }
        worths[g] = std::isnan(best + second) ? -INFINITY : best + second;
    }
    for (int g = 0; g < router.groups; ++g) {
        int better = 0;
        for (int other = 0; other < router.groups; ++other)
            better += worths[other] > worths[g] || (worths[other] == worths[g] && other < g);
        if (better >= router.kept_groups) std::fill_n(ranks + g * size, size, -INFINITY);
    }
}

// `ranks` and `scores` are scratch, one an expert. It overwrites the logits.
void pick(const Router& router, float* logits, float* ranks, float* scores, int32_t* experts,
          float* weights) {
    const int count = router.rows->count;
    const float top = *std::max_element(logits, logits + count);
    float total = 0;
    for (int e = 0; e < count; ++e) {
        scores[e] =
            router.sigmoid ? 1 / (1 + rounded::exp(-logits[e])) : rounded::exp(logits[e] - top);
        total += scores[e];
    }
    for (int e = 0; e < count; ++e) {
        if (!router.sigmoid) scores[e] /= total;
        // Logits rank as scores do, and still differ where scores have rounded to 0 or 1.
        ranks[e] = router.preference ? scores[e] + router.preference[e] : logits[e];
        // Above the mark of an expert that is taken. A NaN goes on in the weights.
        if (!(ranks[e] > -INFINITY)) ranks[e] = std::numeric_limits<float>::lowest();
    }
    if (router.kept_groups < router.groups) keep_groups(router, scores, logits, ranks);
    float picked = 0;
    for (int p = 0; p < router.picks; ++p) {
        const int best =
            int(std::max_element(ranks, ranks + count) - ranks);  // the first of equals
        ranks[best] = -INFINITY;
        experts[p] = best;
        weights[p] = scores[best];
        picked += scores[best];
    }
    for (int p = 0; p < router.picks; ++p) {
        if (router.renormalize) weights[p] /= picked + 1e-20f;
        weights[p] *= router.scale;
    }
}

// A slot is one pick of one token. Slots are numbered so that an expert's are adjacent.
class ExpertSum {
public:
    ExpertSum(Cpu& cpu, const Experts& experts, const std::array<ExpertCutoff, 2>& cutoffs,
              int tokens, const Picks& picks, const bool* sparse)
        : cpu_(cpu),
          experts_(experts),
          cutoffs_(cutoffs),
          tokens_(tokens),
          picks_(picks),
          width_(experts.width),
          slots_(size_t(tokens) * picks.count, -1),
          token_of_(slots_.size()),
          weights_(slots_.size()),
          sparse_(new bool[slots_.size()]),
          outputs_(cpu.expert_outputs.get(slots_.size() * width_)) {
        std::vector<int> picked;  // places in `picks`
        for (int at = 0; at < int(slots_.size()); ++at)
            if (picks.experts[at] >= 0) picked.push_back(at);
        std::stable_sort(picked.begin(), picked.end(),
                         [&](int a, int b) { return picks.experts[a] < picks.experts[b]; });
        for (int slot = 0; slot < int(picked.size()); ++slot) {
            const int at = picked[slot], expert = picks.experts[at];
            if (!experts.each[expert][0].rows)
                throw std::invalid_argument("an expert that was picked is not in memory");
            slots_[at] = slot;
            token_of_[slot] = at / picks.count;
            weights_[slot] = picks.weights[at];
            sparse_[slot] = sparse[token_of_[slot]];
            if (tasks_.empty() || tasks_.back().expert != expert ||
                tasks_.back().tokens == kTaskTokens)
                tasks_.push_back({expert, slot, 0, at % picks.count});
            ++tasks_.back().tokens;
        }
        // The longest first, so that threads finish together. A later pick is lighter, and so
        // reads fewer rows.
        std::sort(tasks_.begin(), tasks_.end(), [](const Task& a, const Task& b) {
            return a.tokens != b.tokens ? a.tokens > b.tokens : a.place < b.place;
        });
    }

    void run_experts(const float* x) {
        const int threads = cpu_.pool.threads(), tasks = int(tasks_.size());
        const bool large =
            int64_t(width_) * (experts_.halves + experts_.gates.size) >= kLargeExpert;
        if (tasks == 1 || (large && tasks < 4 * threads)) {
            for (const Task& task : tasks_) run_expert(cpu_, task, x);
            return;
        }
        while (int(cpu_.lanes.size()) < threads)
            cpu_.lanes.push_back(std::make_unique<Cpu>(1, cpu_.kernels));
        for (const auto& lane : cpu_.lanes) lane->method = cpu_.method.load();
        std::atomic<bool> out_of_memory{false};
        const Timed timed(cpu_, Stage::experts);
        const auto guarded = [&](const auto& work) {
            try {
                work();
            } catch (const std::bad_alloc&) {
                out_of_memory = true;  // a task must not throw
            }
        };
        if (slots_.size() > kFewPicks || tasks <= threads) {
            cpu_.pool.run(tasks, [&](int task, int thread) {
                guarded([&] { run_expert(*cpu_.lanes[thread], tasks_[task], x); });
            });
        } else {
            float* values = cpu_.expert_values.get(slots_.size() * experts_.gates.size);
            std::atomic<bool> ready[kFewPicks] = {};
            // Tasks are claimed in order, so the one that another waits for has begun.
            cpu_.pool.run(2 * tasks, [&](int number, int thread) {
                const Task& task = tasks_[number % tasks];
                float* own = values + size_t(task.first) * experts_.gates.size;
                if (number < tasks) {
                    guarded([&] { find_values(*cpu_.lanes[thread], task, x, own); });
                    ready[number] = true;
                    return;
                }
                while (!ready[number - tasks]) std::this_thread::yield();
                guarded([&] { find_outputs(*cpu_.lanes[thread], task, own); });
            });
        }
        for (const auto& lane : cpu_.lanes) {
            cpu_.weights_skipped += lane->weights_skipped.exchange(0);
            cpu_.bytes_read += lane->bytes_read.exchange(0);
        }
        if (out_of_memory) throw std::bad_alloc();
    }

    // In the order of each token's picks, which no batch or thread count changes.
    void add_up(bool add, float* out) {
        const Timed timed(cpu_, Stage::adding_up);
        cpu_.pool.run(tokens_, [&](int t, int) {
            const int* slots = slots_.data() + size_t(t) * picks_.count;
            for (int first = 0; first < width_; first += kBlock) {
                const int size = std::min(kBlock, width_ - first);
                float sums[kBlock] = {};
                for (int p = 0; p < picks_.count; ++p) {
                    if (slots[p] < 0) continue;
                    const float* output = outputs_ + size_t(slots[p]) * width_ + first;
                    const float weight = weights_[slots[p]];
                    fetch(output + size, std::min(kBlock, width_ - first - size));
                    for (int c = 0; c < size; ++c) sums[c] += output[c] * weight;
                }
                float* target = out + size_t(t) * width_ + first;
                for (int c = 0; c < size; ++c) target[c] = add ? target[c] + sums[c] : sums[c];
            }
        });
    }

private:
    struct Task {
        int expert;
        int first;  // slot
        int tokens;
        int place;  // among its first token's picks
    };

    // On `worker`, which is the whole pool or one thread's lane.
    void run_expert(Cpu& worker, const Task& task, const float* x) const {
        float* values = worker.expert_values.get(size_t(task.tokens) * experts_.gates.size);
        find_values(worker, task, x, values);
        find_outputs(worker, task, values);
    }

    // Those of the expert's neurons, (task.tokens, neurons).
    void find_values(Cpu& worker, const Task& task, const float* x, float* values) const {
        const int neurons = experts_.gates.size, halves = experts_.halves;
        float* inputs = worker.expert_inputs.get(size_t(task.tokens) * (width_ + halves));
        float* gate_up = inputs + size_t(task.tokens) * width_;
        for (int t = 0; t < task.tokens; ++t)
            std::copy_n(x + size_t(token_of_[task.first + t]) * width_, width_,
                        inputs + size_t(t) * width_);
        project(worker, task, 0, inputs, gate_up);
        const Values up = {halves > neurons ? gate_up + neurons : nullptr, halves};
        activate(worker, experts_.gates, {gate_up, halves}, up, task.tokens, values);
    }

    void find_outputs(Cpu& worker, const Task& task, const float* values) const {
        project(worker, task, 1, values, outputs_ + size_t(task.first) * width_);
    }

    void project(Cpu& worker, const Task& task, int index, const float* from, float* to) const {
        const ExpertSite& site = experts_.each[task.expert][index];
        Selector selector = site.selector;
        selector.threshold = cutoffs_[index].threshold;
        selector.fine = cutoffs_[index].fine;
        selector.limit = 1;
        selector.sparse = sparse_.get() + task.first;
        selector.weights = weights_.data() + task.first;
        weighted_sum(worker, *site.rows, &selector, site.bias, from, task.tokens, worker.method,
                     false, to);
    }

    Cpu& cpu_;
    const Experts& experts_;
    const std::array<ExpertCutoff, 2> cutoffs_;
    const int tokens_;
    const Picks picks_;
    const int width_;
    std::vector<int> slots_;     // (tokens, picks); -1 for a pick that is left out
    std::vector<int> token_of_;  // these four: by slot
    std::vector<float> weights_;
    std::unique_ptr<bool[]> sparse_;
    float* const outputs_;
    std::vector<Task> tasks_;
};

}  // namespace

void route(Cpu& cpu, const Router& router, const float* x, int tokens, int32_t* experts,
           float* weights) {
    const size_t count = router.rows->count, all = tokens * count;
    float* logits = cpu.expert_inputs.get(3 * all);
    dot(cpu, *router.rows, router.bias, x, tokens, nullptr, Method::automatic, logits);
    cpu.pool.run(tokens, [&](int t, int) {
        float* own = logits + t * count;
        const size_t at = size_t(t) * router.picks;
        pick(router, own, own + all, own + 2 * all, experts + at, weights + at);
    });
}

void mix(Cpu& cpu, const Experts& experts, const std::array<ExpertCutoff, 2>& cutoffs,
         const float* x, int tokens, const Picks& picks, const bool* sparse, bool add, float* out) {
    ExpertSum sum(cpu, experts, cutoffs, tokens, picks, sparse);
    sum.run_experts(x);
    sum.add_up(add, out);
}

}  // namespace hotcold
