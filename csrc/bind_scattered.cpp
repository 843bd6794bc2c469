// Indexed and latent attention as Python gives them, checked.
#include "bind_attention.h"
#include "indexed_attention.h"
#include "latent_attention.h"

namespace hotcold {
namespace {

int vector_size(size_t size) {
    require(size % 8 == 0, "the head size must be a multiple of 8");
    return size_of(size);
}

// A page of these caches is one block.
template <class Bytes>
CacheShape one_block(const Bytes& bytes_of) {
    return {1, 1, {bytes_of(Cache{nullptr, false}), bytes_of(Cache{nullptr, true})}};
}

// These two are views, with what they point into kept alive.
struct OwnedIndexed : Indexed {
    OwnedIndexed(size_t heads, size_t kv_heads, Vector speeds, size_t heads_of_index,
                 size_t rotated_pairs, size_t group_size, size_t chosen_groups, Vector norm,
                 float norm_eps)
        : Indexed{size_of(heads),
                  size_of(kv_heads),
                  vector_size(2 * speeds.size()),
                  speeds.data(),
                  size_of(heads_of_index),
                  vector_size(norm.size()),
                  int(rotated_pairs),
                  size_of(group_size),
                  int(std::min(chosen_groups, 2 * kMostSize)),
                  norm.data(),
                  norm_eps},
          held{speeds, norm} {
        require(queries % keys == 0, "the query heads do not fit the cache's heads");
        require(rotated_pairs <= std::min(speeds.size(), norm.size() / 2),
                "more elements rotate than a head has");
        require(group <= kSegment && groups > 0, "a group is too large, or none is chosen");
        groups = std::min(groups, int(2 * kMostSize) / group);  // no context has more
        size_of(inputs()), size_of(index_inputs());
    }

    size_t outputs() const { return size_t(queries) * size; }
    size_t inputs() const { return outputs() + size_t(2) * keys * size; }
    size_t index_inputs() const { return size_t(index_heads + 1) * index_size; }
    CacheShape cache_shape() const {
        return one_block([&](const Cache& cache) { return page_bytes(cache); });
    }

    Vector held[2];
};

struct OwnedLatent : Latent {
    OwnedLatent(size_t head_count, size_t latent_size, Vector speeds, Bytes key_rows,
                Bytes value_rows, bool bytes)
        : Latent{size_of(head_count),
                 vector_size(latent_size),
                 vector_size(2 * speeds.size()),
                 speeds.data(),
                 {},
                 {}},
          held_frequencies(speeds),
          held_rows{key_rows, value_rows} {
        const auto view = [&](const Bytes& rows) {
            require(size_of(rows.shape(0)) % heads == 0, "each head needs as many rows");
            require(
                rows.shape(1) % 2 == 0 && rows.shape(1) >= Cache{nullptr, bytes}.head_bytes(rank),
                "the rows do not have the bytes that their length needs");
            return HeadRows{rows.data(), bytes, rows.shape(1), int(rows.shape(0)) / heads};
        };
        keys = view(key_rows), values = view(value_rows);
        size_of(size_t(heads) * (rank + rotary));
    }

    size_t queries() const { return size_t(heads) * (keys.count + rotary); }
    size_t outputs() const { return size_t(heads) * values.count; }
    CacheShape cache_shape() const {
        return one_block([&](const Cache& cache) { return kPage * position_bytes(cache); });
    }

    Vector held_frequencies;
    Bytes held_rows[2];
};

void attend_indexed(Cpu& cpu, const OwnedIndexed& shape, Input qkv, Input index, CacheArray cache,
                    size_t start, Output out) {
    const int tokens = tokens_of(qkv, shape.inputs(), out, shape.outputs());
    tokens_of(index, shape.index_inputs(), out, shape.outputs());
    const Cache view = cache_of(cache, shape.cache_shape(), start, tokens);
    Running running(cpu);
    indexed_attention(cpu, shape, qkv.data(), index.data(), tokens, int(start), view, out.data());
}

void add_indexed(Program& program, const OwnedIndexed& shape, Columns input, Columns index_input,
                 Columns output) {
    const Place qkv = whole_place_of(program, input, shape.inputs());
    const Place index = whole_place_of(program, index_input, shape.index_inputs());
    const Place out = whole_place_of(program, output, shape.outputs());
    const size_t number = add_cache(program, shape.cache_shape());
    add_operator(program, [=, &shape](Step& step) {
        const Cache* cache = step.caches_of(number);
        for (const auto& [rows, start] : step.sequences)
            indexed_attention(step.cpu, shape, step.at(qkv, rows.first), step.at(index, rows.first),
                              rows.size, start, *cache++, step.at(out, rows.first));
    });
}

void append(std::vector<Cached>& tokens, const Cache& cache, int start, int count) {
    for (int t = 0; t < count; ++t) tokens.push_back({cache, start + t});
}

void attend_latent(Cpu& cpu, const OwnedLatent& shape, Input queries, Input latents,
                   CacheArray cache, size_t start, Output out) {
    const int count = tokens_of(queries, shape.queries(), out, shape.outputs());
    tokens_of(latents, shape.rank + shape.rotary, out, shape.outputs());
    std::vector<Cached> tokens;
    append(tokens, cache_of(cache, shape.cache_shape(), start, count), int(start), count);
    Running running(cpu);
    latent_attention(cpu, shape, {queries.data(), ptrdiff_t(shape.queries())},
                     {latents.data(), shape.rank + shape.rotary}, tokens, out.data());
}

void add_latent(Program& program, const OwnedLatent& shape, Columns query_input,
                Columns latent_input, Columns output) {
    const Place queries = place_of(program, query_input, shape.queries());
    const Place latents = place_of(program, latent_input, shape.rank + shape.rotary);
    const Place out = whole_place_of(program, output, shape.outputs());
    const size_t number = add_cache(program, shape.cache_shape());
    add_operator(program, [=, &shape](Step& step) {
        std::vector<Cached> tokens;
        const Cache* cache = step.caches_of(number);
        for (const auto& [rows, start] : step.sequences) append(tokens, *cache++, start, rows.size);
        latent_attention(step.cpu, shape, step.values(queries), step.values(latents), tokens,
                         step.at(out));
    });
}

}  // namespace

void bind_scattered(nb::module_& module, nb::class_<Cpu>& cpu, nb::class_<Program>& program) {
    using namespace nb::literals;
    nb::class_<OwnedIndexed>(module, "Indexed")
        .def(nb::init<size_t, size_t, Vector, size_t, size_t, size_t, size_t, Vector, float>(),
             "heads"_a, "kv_heads"_a, "frequencies"_a, "index_heads"_a, "pairs"_a, "group"_a,
             "groups"_a, "key_norm"_a, "eps"_a);
    nb::class_<OwnedLatent>(module, "Latent")
        .def(nb::init<size_t, size_t, Vector, Bytes, Bytes, bool>(), "heads"_a, "rank"_a,
             "frequencies"_a, "keys"_a, "values"_a, "eight_bits"_a);
    // An array that was converted would be a copy, and its results lost.
    const auto cache = "cache"_a.noconvert(), out = "out"_a.noconvert();
    cpu.def("attend_indexed", attend_indexed, "kernel"_a, "qkv"_a, "index"_a, cache, "start"_a, out)
        .def("attend_latent", attend_latent, "kernel"_a, "queries"_a, "latents"_a, cache, "start"_a,
             out);
    program.def("attend_indexed", add_indexed, nb::keep_alive<1, 2>())
        .def("attend_latent", add_latent, nb::keep_alive<1, 2>());
}

}  // namespace hotcold
