#include "indexed_attention.h"

#include <cmath>
#include <functional>

#include "rope.h"

namespace hotcold {
namespace {

constexpr int kSlab = 32;  // tokens whose index scores are held at a time
constexpr int kRun = 512;  // groups that a task scores

// Up to kSlab tokens.
class IndexedAttention {
public:
    IndexedAttention(Cpu& cpu, const Indexed& shape, int tokens, int start, const Cache& cache)
        : cpu_(cpu),
          shape_(shape),
          cache_(cache),
          tokens_(tokens),
          start_(start),
          width_(size_t(shape.queries) * shape.size),
          index_width_(size_t(shape.index_heads) * shape.index_size),
          page_(shape.page_bytes(cache)),
          most_groups_(groups_of(tokens - 1)),
          scratch_size_(std::max({2 * size_t(shape.size), 3 * size_t(shape.index_size),
                                  size_t(shape.index_heads) * kRun, size_t(most_groups_)})),
          queries_(cpu.inputs.get(tokens * (width_ + index_width_ + most_groups_))),
          index_queries_(queries_ + tokens * width_),
          scores_(index_queries_ + tokens * index_width_),
          scratch_(cpu.peaks.get(cpu.pool.threads() * scratch_size_)) {}

    void run(const float* qkv, const float* index, float* out) {
        const size_t inputs = width_ + size_t(2) * shape_.keys * shape_.size;
        cpu_.pool.run(tokens_, [&](int t, int thread) {
            store(t, qkv + t * inputs, scratch_of(thread));
            store_index(t, index + t * (index_width_ + shape_.index_size), scratch_of(thread));
        });
        cpu_.pool.run(tokens_, [&](int t, int thread) {
            if ((start_ + t + 1) % shape_.group == 0) pool(groups_of(t) - 1, scratch_of(thread));
        });
        std::vector<Reader> readers;
        if (most_groups_ > shape_.groups) choose_all();
        const size_t vector = cache_.head_bytes(shape_.size);
        for (int t = 0; t < tokens_; ++t)
            for (int head = 0; head < shape_.keys; ++head) {
                const size_t at = t * width_ + head * (width_ / shape_.keys);
                const int seen = shape_.groups * shape_.group + (start_ + t + 1) % shape_.group;
                readers.push_back({keys_of(head, 0),
                                   cache_.bytes,
                                   page_,
                                   2 * vector,
                                   {{0, shape_.size}, {0, 0}},
                                   {vector, shape_.size},
                                   chooses(t) ? chosen_of(t) : nullptr,
                                   chooses(t) ? seen : start_ + t + 1,
                                   queries_ + at,
                                   out + at});
            }
        attend_scattered(cpu_, readers, shape_.queries / shape_.keys);
    }

private:
    // Rotates a token's queries, and caches its keys and values.
    void store(int t, const float* input, float* scratch) const {
        const int size = shape_.size;
        float *turns = scratch, *x = scratch + size;
        find_turns(start_ + t, shape_.frequencies, size / 2, turns);
        for (size_t at = 0; at < width_; at += size) {
            float* query = queries_ + t * width_ + at;
            rotate(input + at, turns, size / 2, 1 / std::sqrt(float(size)), query);
            if (cache_.bytes) cpu_.kernels.mix_head(query, size);  // as the keys, so scores stay
        }
        for (int head = 0; head < shape_.keys; ++head) {
            uint8_t* to = keys_of(head, start_ + t);
            rotate(input + width_ + size_t(head) * size, turns, size / 2, 1, x);
            store_piece(cpu_.kernels, cache_.bytes, x, size, to);
            std::copy_n(input + width_ + size_t(shape_.keys + head) * size, size, x);
            store_piece(cpu_.kernels, cache_.bytes, x, size, to + cache_.head_bytes(size));
        }
    }

    // The key is kept as it is, since a sequence may go back into the middle of a group.
    void store_index(int t, const float* input, float* turns) const {
        const int size = shape_.index_size;
        find_turns(start_ + t, shape_.frequencies, shape_.pairs, turns);
        for (size_t at = 0; at < index_width_; at += size)
            rotate_index(input + at, turns, index_queries_ + t * index_width_ + at);
        cpu_.kernels.store_halves(input + index_width_, size,
                                  reinterpret_cast<uint16_t*>(index_key(start_ + t)), 1);
    }

    void rotate_index(const float* x, const float* turns, float* out) const {
        std::copy_n(x, shape_.index_size, out);
        rotate(x, turns, shape_.pairs, 1, out);
    }

    // A group's key is the mean of its positions', after a norm, rotated as its first position.
    void pool(int group, float* scratch) const {
        const int size = shape_.index_size, count = shape_.group;
        float *key = scratch, *normed = key + size, *turns = normed + size, shares[kSegment];
        const uint8_t* starts[kSegment];
        for (int i = 0; i < count; ++i)
            starts[i] = index_key(group * count + i), shares[i] = 1.0f / float(count);
        cpu_.kernels.scattered[0].sum({starts, count, 0, size}, shares, 0, 1, key, 0);
        cpu_.kernels.norm(key, shape_.key_norm, nullptr, size, shape_.eps, normed);
        find_turns(group * count, shape_.frequencies, shape_.pairs, turns);
        rotate_index(normed, turns, key);
        store_piece(cpu_.kernels, false, key, size, pooled_key(group));
    }

    void choose_all() {
        chosen_.resize(size_t(tokens_) * (shape_.groups + 1) * shape_.group);
        const int runs = ceil_div(most_groups_, kRun);
        cpu_.pool.run(runs * tokens_, [&](int task, int thread) {
            const int t = task % tokens_, first = task / tokens_ * kRun;
            if (chooses(t) && first < groups_of(t))
                score(t, {first, std::min(kRun, groups_of(t) - first)}, scratch_of(thread));
        });
        cpu_.pool.run(tokens_, [&](int t, int thread) {
            if (chooses(t)) choose(t, scratch_of(thread));
        });
        for (int t = 0; t < tokens_; ++t)
            if (chooses(t)) cpu_.bytes_read += int64_t(groups_of(t)) * 2 * shape_.index_size;
    }

    // No score is NaN, so they can be sorted.
    void score(int t, Range groups, float* products) const {
        const uint8_t* starts[kRun];
        for (int g = 0; g < groups.size; ++g) starts[g] = pooled_key(groups.first + g);
        const int size = shape_.index_size;
        cpu_.kernels.scattered[0].dot({starts, groups.size, 0, size},
                                      index_queries_ + t * index_width_, size, shape_.index_heads,
                                      false, products, kRun);
        float* scores = scores_ + size_t(t) * most_groups_ + groups.first;
        std::fill_n(scores, groups.size, 0.0f);
        for (int head = 0; head < shape_.index_heads; ++head, products += kRun)
            for (int g = 0; g < groups.size; ++g) scores[g] += products[g] > 0 ? products[g] : 0;
    }

    // The positions of the best groups, the earlier of equals, and of the unfinished one. They
    // rise.
    void choose(int t, float* best) {
        const int count = groups_of(t), wanted = shape_.groups;
        const float* scores = scores_ + size_t(t) * most_groups_;
        std::copy_n(scores, count, best);
        std::nth_element(best, best + wanted - 1, best + count, std::greater<float>());
        const float least = best[wanted - 1];
        auto equals = std::count(best, best + wanted, least);
        int* next = chosen_of(t);
        for (int g = 0; g < count; ++g)
            if (scores[g] > least || (scores[g] == least && equals-- > 0))
                for (int i = 0; i < shape_.group; ++i) *next++ = g * shape_.group + i;
        for (int at = count * shape_.group; at <= start_ + t; ++at) *next++ = at;
    }

    int groups_of(int t) const { return (start_ + t + 1) / shape_.group; }  // that are complete
    bool chooses(int t) const { return groups_of(t) > shape_.groups; }
    int* chosen_of(int t) { return &chosen_[size_t(t) * (shape_.groups + 1) * shape_.group]; }
    float* scratch_of(int thread) const { return scratch_ + thread * scratch_size_; }

    uint8_t* keys_of(int head, int position) const {
        return cache_.data + position / kPage * page_ + head * shape_.head_stride(cache_) +
               position % kPage * 2 * cache_.head_bytes(shape_.size);
    }
    uint8_t* index_slot(int position, int slot) const {
        return keys_of(shape_.keys, position & -kPage) + size_t(slot) * 2 * shape_.index_size;
    }
    uint8_t* index_key(int position) const { return index_slot(position, position % kPage); }
    uint8_t* pooled_key(int group) const {
        const int last = (group + 1) * shape_.group - 1;
        return index_slot(last, kPage + last % kPage / shape_.group);
    }

    Cpu& cpu_;
    const Indexed& shape_;
    const Cache& cache_;
    const int tokens_, start_;
    const size_t width_, index_width_;  // of a token's queries
    const size_t page_;
    const int most_groups_;
    const size_t scratch_size_;  // of one thread
    float *const queries_, *const index_queries_, *const scores_, *const scratch_;
    std::vector<int> chosen_;
};

}  // namespace

void indexed_attention(Cpu& cpu, const Indexed& shape, const float* qkv, const float* index,
                       int tokens, int start, const Cache& cache, float* out) {
    const Timed timed(cpu, Stage::mixers);
    for (int t = 0; t < tokens; t += kSlab) {
        const size_t heads = size_t(t) * shape.size;
        IndexedAttention(cpu, shape, std::min(kSlab, tokens - t), start + t, cache)
            .run(qkv + heads * (shape.queries + 2 * shape.keys),
                 index + size_t(t) * (shape.index_heads + 1) * shape.index_size,
                 out + heads * shape.queries);
    }
}

}  // namespace hotcold
