#include "bind_program.h"

#include <nanobind/stl/tuple.h>

#include "bind_attention.h"
#include "bind_rows.h"
#include "logits.h"

namespace hotcold {
namespace {

constexpr size_t kMostArrays = 1 << 12;
// Tokens. A longer step takes seconds, so Ctrl-C gets its chance after each layer.
constexpr int kMostUnbroken = 32;

using Floats = Array<float, 1>;
// The snapshot before, each stop's tokens and snapshot, and any room for the inputs and rates.
using RecurrenceArrays = std::tuple<std::optional<Vector>, std::vector<std::pair<size_t, Floats>>,
                                    std::optional<std::pair<Output, Output>>>;

// With `flagged`, the cutoff applies to the step's sparse tokens, and otherwise to all.
void project(Program& program, const Site& site, std::array<float, 3> cutoff, bool flagged,
             Columns input, Columns output, bool add) {
    const Place x = whole_place_of(program, input, site.rows.count);
    const Place out = whole_place_of(program, output, site.rows.length);
    add_operator(program, [=, &site](Step& step) {
        const bool* sparse = step.sparse;
        if (!flagged) {
            bool* all = step.cpu.chosen.get(step.tokens);
            std::fill_n(all, step.tokens, true), sparse = all;
        }
        const Selector selector = site.selector(cutoff, sparse);
        weighted_sum(step.cpu, site.rows, &selector, site.bias.data(), step.at(x), step.tokens,
                     step.cpu.method, add, step.at(out));
    });
}

void dot_rows(Program& program, const OwnedRows& rows, std::optional<Vector> bias, Columns input,
              std::optional<Columns> selection, Columns output) {
    rows.require_dot(bias);
    const Place x = whole_place_of(program, input, rows.length);
    const Place out = whole_place_of(program, output, rows.count);
    std::optional<Place> flags;
    if (selection) flags = whole_place_of(program, *selection, rows.count);
    add_operator(program, [=, &rows](Step& step) {
        bool* selected = nullptr;
        if (flags) {
            selected = step.cpu.chosen.get(size_t(step.tokens) * rows.count);
            step.each_token([&](int t) {
                const float* from = step.at(*flags, t);
                std::transform(from, from + rows.count, selected + size_t(t) * rows.count,
                               [](float flag) { return flag != 0; });
            });
        }
        dot(step.cpu, rows, bias ? bias->data() : nullptr, step.at(x), step.tokens, selected,
            step.cpu.method, step.at(out));
    });
}

void narrow(Program& program, Columns input, Columns output) {
    require(!program.narrowed, "a program is narrowed only once");
    const Place x = place_of(program, input);
    program.narrowed = true;
    const Place out = place_of(program, output, x.size);
    require(x.array != out.array, "the wanted tokens need an array of their own");
    add_operator(program, [=](Step& step) {
        step.tokens = int(step.wanted.size());
        for (int t = 0; t < step.tokens; ++t)
            std::copy_n(step.at(x, step.wanted[t]), x.size, step.at(out, t));
    });
}

void finish(Program& program, Columns scores, float cap, Columns best) {
    const Place logits = whole_place_of(program, scores, 0);
    const Place candidates = whole_place_of(program, best, 0);
    require(candidates.size <= logits.size, "there are more candidates than logits");
    require(candidates.array != logits.array, "the candidates need an array of their own");
    add_operator(program, [=](Step& step) {
        finish_logits(step.cpu, step.at(logits), logits.size, step.tokens, cap, candidates.size,
                      reinterpret_cast<int32_t*>(step.at(candidates)));
    });
}

void mark(Program& program) {
    add_operator(program, [](Step& step) {
        const int64_t skipped = step.cpu.weights_skipped;
        step.marks.emplace_back(skipped - step.skipped_before, step.ruled_out);
        step.skipped_before = skipped, step.ruled_out = 0;
    });
}

Recurrence recurrence_of(const RecurrenceArrays& arrays, RecurrentShape shape, size_t tokens) {
    const auto& [before, stops, kept] = arrays;
    require(!before || before->size() == shape.snapshot, "a snapshot has the wrong size");
    Recurrence view = {before ? before->data() : nullptr, {}, nullptr, nullptr};
    const float* last = view.before;
    size_t total = 0;
    for (const auto& [count, snapshot] : stops) {
        require(snapshot.size() == shape.snapshot, "a snapshot has the wrong size");
        require(snapshot.data() != last, "a snapshot cannot replace its source");
        view.stops.push_back({size_of(count), snapshot.data()});
        total += count, last = snapshot.data();
    }
    require(total == tokens, "the stops must cover the sequence's tokens");
    if (!kept) return view;
    require(size_t(tokens_of(kept->first, shape.inputs, kept->second, shape.rates)) == tokens,
            "a replay needs room for each token");
    view.inputs = kept->first.data(), view.rates = kept->second.data();
    return view;
}

// `spans` has each sequence's number of tokens, and the position of its first.
std::vector<Mark> run(Cpu& cpu, Program& program, const std::vector<Floats>& arrays,
                      Array<const bool, 1> sparse,
                      const std::vector<std::pair<size_t, size_t>>& spans, std::vector<int> wanted,
                      const std::vector<CacheArray>& caches,
                      const std::vector<RecurrenceArrays>& recurrences) {
    Step step = {cpu, size_of(sparse.size()), sparse.data(), {}, {}, std::move(wanted), {}, {}};
    require(step.wanted.size() <= sparse.size(), "more tokens are wanted than there are");
    for (const int token : step.wanted)
        require(token >= 0 && token < step.tokens, "there is no such token");
    require(arrays.size() >= program.needs.size(), "an array is missing");
    for (size_t i = 0; i < program.needs.size(); ++i) {
        const Program::Need need = program.needs[i];
        const size_t size = std::max(need.all * step.tokens, need.wanted * step.wanted.size());
        require(size <= arrays[i].size(), "an array is too short");
        require(size <= kMostElements, "too many tokens");
        step.arrays.push_back(arrays[i].data());
    }
    int end = 0;
    for (const auto& [count, start] : spans) {
        require(size_of(count) <= step.tokens - end, "the sequences have too many tokens");
        require(start <= kMostSize, "a position is too large");
        step.sequences.push_back({{end, int(count)}, int(start)}), end += int(count);
    }
    require(end == step.tokens, "a token belongs to no sequence");
    require(caches.size() == program.attentions.size() * spans.size() &&
                recurrences.size() == program.recurrents.size() * spans.size(),
            "each mixer needs a state for each sequence");
    for (const CacheShape& shape : program.attentions)
        for (const auto& [rows, start] : step.sequences)
            step.caches.push_back(cache_of(caches[step.caches.size()], shape, start, rows.size));
    for (const RecurrentShape shape : program.recurrents)
        for (const Sequence& sequence : step.sequences)
            step.recurrences.push_back(
                recurrence_of(recurrences[step.recurrences.size()], shape, sequence.rows.size));

    program.sealed = true;
    const bool pauses = step.tokens > kMostUnbroken;
    for (auto next = program.operators.begin(); next != program.operators.end();) {
        if (PyErr_CheckSignals()) throw nb::python_error();
        Running running(cpu);
        step.skipped_before = cpu.weights_skipped;
        const size_t marks = step.marks.size();
        while (next != program.operators.end() && !(pauses && step.marks.size() > marks))
            (*next++)(step);
    }
    return std::move(step.marks);
}

}  // namespace

Place place_of(Program& program, const Columns& columns, size_t size) {
    const auto [array, stride, first, count] = columns;
    require(!program.sealed, "a program cannot change once it has run");
    require(array < kMostArrays, "too many arrays");
    require(size_of(count) <= size_of(stride) && first <= stride - count,
            "the columns do not fit their rows");
    require(size == 0 || size == count, "an operand's width does not fit its operator");
    program.needs.resize(std::max(program.needs.size(), array + 1));
    size_t& need = program.narrowed ? program.needs[array].wanted : program.needs[array].all;
    need = std::max(need, stride);
    return {int(array), int(stride), int(first), int(count)};
}

Place whole_place_of(Program& program, const Columns& columns, size_t size) {
    const Place place = place_of(program, columns, size);
    require(place.whole(), "this operator takes only whole rows");
    return place;
}

void add_operator(Program& program, std::function<void(Step&)> body) {
    require(!program.sealed, "a program cannot change once it has run");
    program.operators.push_back(std::move(body));
}

nb::class_<Program> bind_program(nb::module_& module, nb::class_<Cpu>& cpu) {
    using namespace nb::literals;
    nb::class_<Program> program(module, "Program");
    program.def(nb::init<>())
        .def("project", project, nb::keep_alive<1, 2>())
        .def("dot", dot_rows, "rows"_a, "bias"_a.none(), "x"_a, "selected"_a.none(), "out"_a,
             nb::keep_alive<1, 2>())
        .def("narrow", narrow)
        .def("finish", finish)
        .def("mark", mark);
    // An array that was converted would be a copy, and its results lost.
    cpu.def("run", run, "program"_a, "arrays"_a.noconvert(), "sparse"_a, "spans"_a, "wanted"_a,
            "caches"_a.noconvert(), "recurrences"_a.noconvert());
    return program;
}

}  // namespace hotcold
