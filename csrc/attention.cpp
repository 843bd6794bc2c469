// The KV cache's layout, and the division of attention among threads.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "operators.h"
#include "rope.h"
#include "rounded.h"

namespace hotcold {
namespace {

constexpr int kShortContext = 256;  // positions, at which claiming a task costs as much as a head
constexpr int kLeastPages = 4;      // in a task that scores a part of a head's positions
constexpr int kLeastChannels = 32;  // in one that sums a part of its values: a cache line of f16

// Queries of one key-value head that share a pass over its cache.
struct Tile {
    Queries queries;
    Pages pages;  // without those that are behind every query's window
    // Counted from the first of those pages: the positions that each query sees.
    int firsts[kQueries], lengths[kQueries];
    float sinks[kQueries];

    int longest() const { return lengths[queries.count - 1]; }
};

// The share of their time that threads spend working on so many equal tasks.
double efficiency(int tasks, int threads) { return double(tasks) / round_up(tasks, threads); }

class Attention {
public:
    Attention(Cpu& cpu, const Heads& heads, const float* qkv, int tokens, int start,
              const Cache& cache, float* out)
        : cpu_(cpu),
          kernels_(cpu.kernels),
          attend_(cache.bytes ? cpu.kernels.attend_bytes : cpu.kernels.attend_halves),
          heads_(heads),
          cache_(cache),
          qkv_(qkv),
          out_(out),
          tokens_(tokens),
          start_(start),
          threads_(cpu.pool.threads()),
          size_(heads.size),
          shared_(heads.queries / heads.keys),
          width_(size_t(heads.queries) * size_),
          block_(kPage * cache.head_bytes(size_)),
          page_stride_(2 * heads.keys * block_),
          scores_size_(round_up(std::min(start, heads.window + kPage) + tokens, kPage)),
          scratch_size_(size_t(kQueries) * round_up(size_, kPage)),
          queries_(cpu.inputs.get(tokens * (width_ + size_))),
          turns_(queries_ + tokens * width_),
          scratch_(cpu.peaks.get(threads_ * scratch_size_)) {}

    void run() {
        cpu_.pool.run(tokens_, [&](int t, int) {
            find_turns(start_ + t, heads_.frequencies, size_ / 2, turns_of(t));
        });
        const int per_head = tokens_ * shared_, fewest = ceil_div(per_head, kQueries);
        const int tasks = heads_.keys * fewest;
        const bool long_context = std::min(start_, heads_.window) >= kShortContext;
        if (long_context && tasks < 4 * threads_ && efficiency(tasks, threads_) < 0.9)
            return by_positions(fewest);
        // As few passes over a head's cache as leave no thread idle.
        by_queries(std::max(fewest, std::min(per_head, threads_ / heads_.keys)));
    }

private:
    // A task takes a tile from its scores to its outputs.
    void by_queries(int tiles) {
        const size_t per_thread = kQueries * scores_size_;
        float* scores = cpu_.partial.get(threads_ * per_thread);
        const auto attend = [&](int head, int index, int thread) {
            Tile tile = make_tile(head, index, tiles, scores + thread * per_thread);
            attend_.score(tile.queries, tile.pages, 0, tile.pages.count, scratch_of(thread));
            for (int q = 0; q < tile.queries.count; ++q) exponentiate(tile, q);
            attend_.weigh(tile.queries, tile.pages, tile.longest(), 0, size_, scratch_of(thread));
            unmix(tile);
        };
        const int keys = heads_.keys;
        if (tiles == 1) {  // then what a thread stores stays in its own core's cache
            const int step = ceil_div(keys, (start_ < kShortContext ? 1 : 4) * threads_);
            cpu_.pool.run(ceil_div(keys, step), [&](int task, int thread) {
                for (int head = task * step; head < std::min((task + 1) * step, keys); ++head)
                    store(head, thread), attend(head, 0, thread);
            });
        } else {
            cpu_.pool.run(keys, [&](int head, int thread) { store(head, thread); });
            cpu_.pool.run(keys * tiles, [&](int task, int thread) {
                attend(task / tiles, task % tiles, thread);
            });
        }
    }

    // For too few tiles to keep the threads busy. They share out a tile's positions to score them,
    // and then its channels to sum the values, so each sum keeps its order, and its bits.
    void by_positions(int tiles_per_head) {
        const int count = heads_.keys * tiles_per_head;
        float* scores = cpu_.partial.get(count * kQueries * scores_size_);
        std::vector<Tile> tiles;
        for (int i = 0; i < count; ++i)
            tiles.push_back(make_tile(i / tiles_per_head, i % tiles_per_head, tiles_per_head,
                                      scores + i * kQueries * scores_size_));
        cpu_.pool.run(heads_.keys, [&](int head, int thread) { store(head, thread); });

        const int runs = std::clamp(tiles[0].pages.count / kLeastPages, 1, threads_);
        cpu_.pool.run(count * runs, [&](int task, int thread) {
            const Tile& tile = tiles[task / runs];
            const int run = task % runs, pages = tile.pages.count;
            attend_.score(tile.queries, tile.pages, pages * run / runs, pages * (run + 1) / runs,
                          scratch_of(thread));
        });
        const int most = ceil_div(tokens_ * shared_, tiles_per_head);  // queries in a tile
        cpu_.pool.run(count * most, [&](int task, int) {
            Tile& tile = tiles[task / most];
            if (task % most < tile.queries.count) exponentiate(tile, task % most);
        });
        int slices = 1;
        while (efficiency(count * slices, threads_) < 0.9 &&
               size_ % (2 * slices * kLeastChannels) == 0)
            slices *= 2;
        cpu_.pool.run(count * slices, [&](int task, int thread) {
            const Tile& tile = tiles[task / slices];
            const int channels = size_ / slices, first = task % slices * channels;
            attend_.weigh(tile.queries, tile.pages, tile.longest(), first, first + channels,
                          scratch_of(thread));
        });
        for (const Tile& tile : tiles) unmix(tile);
    }

    float* turns_of(int t) const { return turns_ + size_t(t) * size_; }

    // Writes x, which it overwrites, to a block: its cells from `first` on, `stride` apart.
    void write(float* x, uint8_t* to, int slot, int first, int stride) const {
        if (!cache_.bytes)
            return kernels_.store_halves(x, size_, reinterpret_cast<uint16_t*>(to) + first, stride);
        kernels_.mix_head(x, size_);
        const float scale =
            kernels_.store_bytes(x, size_, reinterpret_cast<int8_t*>(to) + first, stride);
        std::memcpy(to + kPage * size_ + slot * sizeof scale, &scale, sizeof scale);
    }

    float growth_at(int position) const {
        if (heads_.growth == 0) return 1;
        return 1 + heads_.growth * rounded::log1p(float(position / heads_.growth_span));
    }

    // Rotates a head's queries, and caches its keys and values. A thread fills whole heads, since
    // neighbouring positions of a key share cache lines.
    void store(int head, int thread) const {
        const size_t input_width = width_ + (heads_.borrows ? 0 : size_t(2) * heads_.keys * size_);
        float* x = scratch_of(thread);
        for (int t = 0; t < tokens_; ++t) {
            const float* input = qkv_ + t * input_width;
            const float query_scale = growth_at(start_ + t) / std::sqrt(float(size_));
            const int slot = (start_ + t) % kPage;
            uint8_t* keys = keys_of(head, (start_ + t) / kPage);
            for (size_t q = size_t(head) * shared_; q < size_t(head + 1) * shared_; ++q) {
                float* query = queries_ + t * width_ + q * size_;
                rotate(input + q * size_, turns_of(t), size_ / 2, query_scale, query);
                if (cache_.bytes) kernels_.mix_head(query, size_);  // as the keys, so scores stay
            }
            if (heads_.borrows) continue;
            rotate(input + width_ + size_t(head) * size_, turns_of(t), size_ / 2, 1.0f, x);
            write(x, keys, slot, slot, kPage);
            std::copy_n(input + width_ + size_t(heads_.keys + head) * size_, size_, x);
            write(x, keys + block_, slot, slot * size_, 1);
        }
    }

    // One of the `tiles` that a head's queries are cut into, token after token.
    Tile make_tile(int head, int index, int tiles, float* scores) const {
        const int64_t per_head = tokens_ * shared_;
        const int first = int(index * per_head / tiles), end = int((index + 1) * per_head / tiles);
        const auto length_of = [&](int i) { return start_ + i / shared_ + 1; };
        const auto first_seen = [&](int i) { return std::max(0, length_of(i) - heads_.window); };
        const int first_page = first_seen(first) / kPage, behind = first_page * kPage;
        Tile tile = {};
        tile.queries.count = end - first;
        for (int i = first, q = 0; i < end; ++i, ++q) {
            const size_t at = i / shared_ * width_ + size_t(head * shared_ + i % shared_) * size_;
            tile.queries.vectors[q] = queries_ + at, tile.queries.outputs[q] = out_ + at;
            tile.queries.scores[q] = scores + q * scores_size_;
            tile.firsts[q] = first_seen(i) - behind, tile.lengths[q] = length_of(i) - behind;
            tile.sinks[q] = heads_.sinks ? heads_.sinks[head * shared_ + i % shared_] : -INFINITY;
        }
        const uint8_t* keys = keys_of(head, first_page);
        tile.pages = {keys, keys + block_, page_stride_, ceil_div(tile.longest(), kPage), size_};
        return tile;
    }

    void exponentiate(Tile& tile, int q) const {
        tile.queries.totals[q] =
            kernels_.exponentiate(tile.queries.scores[q], tile.firsts[q], tile.lengths[q],
                                  tile.pages.count * kPage, heads_.cap, tile.sinks[q]);
    }

    // Undoes the transform of an 8-bit cache's values.
    void unmix(const Tile& tile) const {
        for (int q = 0; cache_.bytes && q < tile.queries.count; ++q)
            kernels_.mix_head(tile.queries.outputs[q], size_);
    }

    uint8_t* keys_of(int head, int page) const {
        return cache_.data + page * page_stride_ + 2 * head * block_;
    }
    float* scratch_of(int thread) const { return scratch_ + thread * scratch_size_; }

    Cpu& cpu_;
    const Kernels& kernels_;
    const AttendKernels& attend_;
    const Heads& heads_;
    const Cache& cache_;
    const float* const qkv_;
    float* const out_;
    const int tokens_, start_, threads_, size_;
    const int shared_;  // queries for each key-value head
    const size_t width_, block_, page_stride_;
    const size_t scores_size_;   // of one query
    const size_t scratch_size_;  // of one thread
    float *const queries_, *const turns_, *const scratch_;
};

}  // namespace

void attention(Cpu& cpu, const Heads& heads, const float* qkv, int tokens, int start,
               const Cache& cache, float* out) {
    if (tokens == 0) return;
    const Timed timed(cpu, Stage::mixers);
    Attention(cpu, heads, qkv, tokens, start, cache, out).run();
    int64_t seen = 0;
    for (int t = 0; t < tokens; ++t) seen += std::min(start + t + 1, heads.window);
    cpu.bytes_read += seen * heads.keys * 2 * int64_t(cache.head_bytes(heads.size));
}

}  // namespace hotcold
