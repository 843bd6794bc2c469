// No key or value is ever made. A head's query is taken into the latent's space, and what it
// gathers there is taken out again.
#include "latent_attention.h"

#include <cmath>

#include "rope.h"

namespace hotcold {
namespace {

constexpr int kSlab = 32;  // tokens that share a pass over the heads' matrices

class LatentAttention {
public:
    LatentAttention(Cpu& cpu, const Latent& shape, int most_tokens)
        : cpu_(cpu),
          shape_(shape),
          size_(shape.rank + shape.rotary),
          width_(size_t(shape.heads) * size_),
          gathered_width_(size_t(shape.heads) * shape.rank),
          most_rows_(std::max(shape.keys.count, shape.values.count)),
          queries_(cpu.inputs.get(most_tokens * (width_ + gathered_width_ + shape.rotary) +
                                  size_t(cpu.pool.threads()) * size_)),
          gathered_(queries_ + most_tokens * width_),
          turns_(gathered_ + most_tokens * gathered_width_),
          scratch_(turns_ + size_t(most_tokens) * shape.rotary),
          starts_(size_t(cpu.pool.threads()) * most_rows_) {}

    void run(Values queries, Values latents, const Cached* tokens, int count, float* out) {
        cpu_.pool.run(count, [&](int t, int thread) {
            store(tokens[t], latents.data + t * latents.stride, turns_ + size_t(t) * shape_.rotary,
                  scratch_ + size_t(thread) * size_);
        });
        cpu_.pool.run(shape_.heads,
                      [&](int head, int thread) { absorb(head, queries, tokens, count, thread); });
        std::vector<Reader> readers;
        for (int t = 0; t < count; ++t) {
            const Cache& cache = tokens[t].cache;
            const Piece latent = {0, shape_.rank};
            readers.push_back({cache.data,
                               cache.bytes,
                               kPage * shape_.position_bytes(cache),
                               shape_.position_bytes(cache),
                               {latent, {cache.head_bytes(shape_.rank), shape_.rotary}},
                               latent,
                               nullptr,
                               tokens[t].position + 1,
                               queries_ + t * width_,
                               gathered_ + t * gathered_width_});
        }
        attend_scattered(cpu_, readers, shape_.heads);
        const HeadRows& values = shape_.values;
        cpu_.pool.run(shape_.heads, [&](int head, int thread) {
            cpu_.kernels.scattered[values.bytes].dot(
                rows_of(values, head, thread), gathered_ + size_t(head) * shape_.rank,
                gathered_width_, count, false, out + size_t(head) * values.count,
                size_t(shape_.heads) * values.count);
        });
    }

private:
    void store(const Cached& token, const float* input, float* turns, float* x) const {
        const auto& [cache, position] = token;
        const int rank = shape_.rank, pairs = shape_.rotary / 2;
        uint8_t* to = cache.data + position * shape_.position_bytes(cache);
        find_turns(position, shape_.frequencies, pairs, turns);
        std::copy_n(input, rank, x);
        store_piece(cpu_.kernels, cache.bytes, x, rank, to);
        rotate(input + rank, turns, pairs, 1, x);
        store_piece(cpu_.kernels, cache.bytes, x, shape_.rotary, to + cache.head_bytes(rank));
    }

    // Makes one head's queries fit the cache.
    void absorb(int head, Values queries, const Cached* tokens, int count, int thread) {
        const int still = shape_.keys.count, rank = shape_.rank, rotary = shape_.rotary;
        const float scale = 1 / std::sqrt(float(still + rotary));
        const float* input = queries.data + size_t(head) * (still + rotary);
        float* query = queries_ + size_t(head) * size_;
        cpu_.kernels.scattered[shape_.keys.bytes].sum(rows_of(shape_.keys, head, thread), input,
                                                      queries.stride, count, query, width_);
        for (int t = 0; t < count; ++t, input += queries.stride, query += width_) {
            for (int i = 0; i < rank; ++i) query[i] *= scale;
            rotate(input + still, turns_ + size_t(t) * rotary, rotary / 2, scale, query + rank);
            if (!tokens[t].cache.bytes) continue;
            cpu_.kernels.mix_head(query, rank);  // as the keys, so scores stay
            cpu_.kernels.mix_head(query + rank, rotary);
        }
    }

    Scattered rows_of(const HeadRows& rows, int head, int thread) {
        const uint8_t** starts = &starts_[size_t(thread) * most_rows_];
        for (int r = 0; r < rows.count; ++r)
            starts[r] = rows.data + (size_t(head) * rows.count + r) * rows.row_bytes;
        return {starts, rows.count, 0, shape_.rank};
    }

    Cpu& cpu_;
    const Latent& shape_;
    const int size_;                       // of a query in the latent's space
    const size_t width_, gathered_width_;  // of a token's queries there, and of what they gather
    const int most_rows_;
    float *const queries_, *const gathered_, *const turns_, *const scratch_;
    std::vector<const uint8_t*> starts_;  // (threads, most rows)
};

}  // namespace

void latent_attention(Cpu& cpu, const Latent& shape, Values queries, Values latents,
                      const std::vector<Cached>& tokens, float* out) {
    const Timed timed(cpu, Stage::mixers);
    const int count = int(tokens.size());
    LatentAttention attention(cpu, shape, std::min(kSlab, count));
    for (int t = 0; t < count; t += kSlab)
        attention.run({queries.data + t * queries.stride, queries.stride},
                      {latents.data + t * latents.stride, latents.stride}, &tokens[t],
                      std::min(kSlab, count - t),
                      out + size_t(t) * shape.heads * shape.values.count);
    for (const HeadRows& rows : {shape.keys, shape.values})
        cpu.bytes_read += int64_t(count) * shape.heads * rows.count * int64_t(rows.row_bytes);
}

}  // namespace hotcold
