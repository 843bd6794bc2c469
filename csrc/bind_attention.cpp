#include "bind_attention.h"

namespace hotcold {
namespace {

using Growth = std::pair<float, size_t>;  // of queries, and its span

Heads heads_of(const Vector& frequencies, size_t keys, size_t width, size_t window, float cap,
               Growth growth, const std::optional<Vector>& sinks) {
    const int size = size_of(2 * frequencies.size());
    require(size % 8 == 0, "the head size must be a multiple of 8");
    require(size_of(width) % (size_t(size) * size_of(keys)) == 0,
            "the query heads do not fit the cache's heads");
    require(!sinks || sinks->size() == width / size, "each query head needs one sink");
    require(growth.second > 0, "the span of the queries' growth is zero");
    return {int(width) / size,
            int(keys),
            size,
            frequencies.data(),
            window && window < 2 * kMostSize ? int(window) : int(2 * kMostSize),
            cap,
            growth.first,
            int(std::min(growth.second, 2 * kMostSize)),
            sinks ? sinks->data() : nullptr};
}

size_t qkv_width(const Heads& heads) {
    return size_t(heads.queries + (heads.borrows ? 0 : 2 * heads.keys)) * heads.size;
}

CacheShape cache_shape(const Heads& heads) {
    const auto block = [&](bool bytes) {
        return kPage * Cache{nullptr, bytes}.head_bytes(heads.size);
    };
    return {size_t(heads.keys), 2, {block(false), block(true)}};
}

void attend(Cpu& cpu, Input qkv, Vector frequencies, CacheArray cache, size_t start, Output out,
            size_t window, float cap, Growth growth, std::optional<Vector> sinks, bool borrows) {
    Heads heads = heads_of(frequencies, cache.shape(1), out.shape(1), window, cap, growth, sinks);
    heads.borrows = borrows;
    const int tokens = tokens_of(qkv, qkv_width(heads), out, out.shape(1));
    const Cache view = cache_of(cache, cache_shape(heads), start, tokens);
    Running running(cpu);
    attention(cpu, heads, qkv.data(), tokens, int(start), view, out.data());
}

void add_attention(Program& program, Vector frequencies, size_t keys, size_t window, float cap,
                   Growth growth, std::optional<Vector> sinks, bool borrows, Columns input,
                   Columns output) {
    const Place out = whole_place_of(program, output, 0);
    Heads heads = heads_of(frequencies, keys, out.size, window, cap, growth, sinks);
    heads.borrows = borrows;
    const Place qkv = whole_place_of(program, input, qkv_width(heads));
    const size_t number = add_cache(program, cache_shape(heads));
    add_operator(program, [=, held = std::pair(frequencies, sinks)](Step& step) {
        const Cache* cache = step.caches_of(number);
        for (const auto& [rows, start] : step.sequences)
            attention(step.cpu, heads, step.at(qkv, rows.first), rows.size, start, *cache++,
                      step.at(out, rows.first));
    });
}

}  // namespace

Cache cache_of(const CacheArray& cache, const CacheShape& shape, size_t start, int tokens) {
    const Cache view = {static_cast<uint8_t*>(cache.data()), cache.dtype() == nb::dtype<int8_t>()};
    require(view.bytes || cache.dtype() == nb::dtype<uint16_t>(), "the cache has the wrong type");
    require(cache.shape(1) == shape.heads && cache.shape(2) == shape.blocks &&
                cache.shape(3) * cache.itemsize() == shape.block_bytes[view.bytes],
            "the cache does not fit the head size");
    require(start <= kMostSize && start + tokens <= cache.shape(0) * kPage,
            "the cache is too short");
    return view;
}

size_t add_cache(Program& program, const CacheShape& shape) {
    require(!program.narrowed, "a mixer needs all of a step's tokens");
    program.attentions.push_back(shape);
    return program.attentions.size() - 1;
}

void bind_attention(nb::class_<Cpu>& cpu, nb::class_<Program>& program) {
    using namespace nb::literals;
    // An array that was converted would be a copy, and its results lost.
    cpu.def("attend", attend, "qkv"_a, "frequencies"_a, "cache"_a.noconvert(), "start"_a,
            "out"_a.noconvert(), "window"_a = 0, "cap"_a = 0.0f, "growth"_a = Growth(0, 1),
            "sinks"_a = nb::none(), "borrows"_a = false);
    program.def("attend", add_attention, "frequencies"_a, "keys"_a, "window"_a, "cap"_a, "growth"_a,
                "sinks"_a.none(), "borrows"_a, "qkv"_a, "out"_a);
}

}  // namespace hotcold
