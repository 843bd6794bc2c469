// A reader's positions are cut into segments, each with a softmax of its own, and those are merged
// in order. So threads share one token's positions, each is read from memory once for all heads,
// and the bits depend neither on the threads nor on the other readers.
#include "scattered_attention.h"

#include <cstring>

#include "rounded.h"

namespace hotcold {
namespace {

constexpr int kMostHeads = 32, kLeastHeads = 4;  // in a task
constexpr int kWave = 8;                         // tasks a thread between merges

struct Task {
    int reader;
    Range positions, heads;
};

class ScatteredAttention {
public:
    ScatteredAttention(Cpu& cpu, const std::vector<Reader>& readers, int heads)
        : cpu_(cpu),
          readers_(readers),
          heads_(heads),
          size_(readers[0].value.size),
          tile_(heads_in_task()),
          wave_(size_t(kWave) * cpu.pool.threads()),
          scores_(cpu.peaks.get(size_t(cpu.pool.threads()) * tile_ * kSegment)),
          sums_(cpu.partial.get(wave_ * tile_ * size_)),
          softened_(wave_ * tile_),
          merged_(readers.size() * heads) {}

    void run() {
        for (int r = 0; r < int(readers_.size()); ++r)
            for (int first = 0, count = readers_[r].count; first < count; first += kSegment)
                for (int head = 0; head < heads_; head += tile_) {
                    tasks_.push_back({r,
                                      {first, std::min(kSegment, count - first)},
                                      {head, std::min(tile_, heads_ - head)}});
                    if (tasks_.size() == wave_) run_wave();
                }
        if (!tasks_.empty()) run_wave();
    }

private:
    // As many as leave no thread idle.
    int heads_in_task() const {
        int64_t segments = 0;
        for (const Reader& reader : readers_) segments += ceil_div(reader.count, kSegment);
        const int wanted = int((2 * cpu_.pool.threads() + segments - 1) / segments);
        const int tiles = std::max(wanted, ceil_div(heads_, kMostHeads));
        return std::min(heads_, round_up(ceil_div(heads_, tiles), kLeastHeads));
    }

    void run_wave() {
        const int count = int(tasks_.size());
        cpu_.pool.run(count, [&](int task, int thread) { attend(task, thread); });
        cpu_.pool.run(tile_, [&](int head, int) {
            for (int task = 0; task < count; ++task)
                if (head < tasks_[task].heads.size) merge(task, head);
        });
        tasks_.clear();
    }

    void attend(int number, int thread) {
        const auto& [index, positions, heads] = tasks_[number];
        const Reader& reader = readers_[index];
        const ScatteredKernels& kernels = cpu_.kernels.scattered[reader.bytes];
        const uint8_t* starts[kSegment];
        for (int i = 0; i < positions.size; ++i) {
            const int at = reader.chosen ? reader.chosen[positions.first + i] : positions.first + i;
            starts[i] = reader.first + at / kPage * reader.page_stride +
                        at % kPage * reader.position_stride;
        }
        float* scores = scores_ + size_t(thread) * tile_ * kSegment;
        const size_t key_size = reader.keys[0].size + reader.keys[1].size;
        const float* queries = reader.queries + heads.first * key_size;
        for (const Piece& key : reader.keys) {
            if (key.size)
                kernels.dot({starts, positions.size, key.offset, key.size}, queries, key_size,
                            heads.size, &key != reader.keys, scores, kSegment);
            queries += key.size;
        }
        const size_t slot = size_t(number) * tile_;
        for (int h = 0; h < heads.size; ++h)
            softened_[slot + h] = cpu_.kernels.soften(scores + h * kSegment, positions.size);
        kernels.sum({starts, positions.size, reader.value.offset, size_}, scores, kSegment,
                    heads.size, sums_ + slot * size_, size_);
    }

    // Adds what a task found for one of its heads to what the earlier segments gave.
    void merge(int number, int place) {
        const Task& task = tasks_[number];
        const Reader& reader = readers_[task.reader];
        const size_t slot = size_t(number) * tile_ + place, head = task.heads.first + place;
        const float* sums = sums_ + slot * size_;
        float* out = reader.out + head * size_;
        const Softened own = softened_[slot];
        Softened& all = merged_[size_t(task.reader) * heads_ + head];
        if (task.positions.first == 0) {
            all = own, std::copy_n(sums, size_, out);
        } else {
            const float peak = std::max(all.peak, own.peak);
            const float kept = share(all.peak - peak), added = share(own.peak - peak);
            for (int i = 0; i < size_; ++i) out[i] = out[i] * kept + sums[i] * added;
            all = {peak, all.total * kept + own.total * added};
        }
        if (task.positions.end() < reader.count) return;
        const float inverse = 1 / all.total;
        for (int i = 0; i < size_; ++i) out[i] *= inverse;
        if (reader.bytes) cpu_.kernels.mix_head(out, size_);  // undoes the values' transform
    }

    // Never subnormal, which is slow on some processors.
    static float share(float gap) { return gap < -60 ? 0 : rounded::exp(gap); }

    Cpu& cpu_;
    const std::vector<Reader>& readers_;
    const int heads_, size_, tile_;
    const size_t wave_;
    float* const scores_;             // (threads, tile, kSegment)
    float* const sums_;               // (wave, tile, size)
    std::vector<Softened> softened_;  // (wave, tile)
    std::vector<Softened> merged_;    // (readers, heads)
    std::vector<Task> tasks_;         // of this wave
};

}  // namespace

void attend_scattered(Cpu& cpu, const std::vector<Reader>& readers, int heads) {
    ScatteredAttention(cpu, readers, heads).run();
    for (const Reader& reader : readers)
        cpu.bytes_read += int64_t(reader.count) * int64_t(reader.position_stride);
}

void store_piece(const Kernels& kernels, bool bytes, float* x, int size, uint8_t* to) {
    if (!bytes) return kernels.store_halves(x, size, reinterpret_cast<uint16_t*>(to), 1);
    kernels.mix_head(x, size);
    const float scale = kernels.store_bytes(x, size, reinterpret_cast<int8_t*>(to), 1);
    std::memcpy(to + size, &scale, sizeof scale);
}

}  // namespace hotcold
