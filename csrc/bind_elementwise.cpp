// A program's operators on each token's values by themselves. A flag is the float 0 or 1.
#include <cstring>

#include "bind_program.h"

namespace hotcold {
namespace {

enum class Combination { add, subtract, multiply, less, greater };

// Calls body(function) with what combines two floats.
template <class Body>
void with_combination(Combination kind, const Body& body) {
    switch (kind) {
        case Combination::add:
            return body([](float a, float b) { return a + b; });
        case Combination::subtract:
            return body([](float a, float b) { return a - b; });
        case Combination::multiply:
            return body([](float a, float b) { return a * b; });
        case Combination::less:
            return body([](float a, float b) { return a < b ? 1.0f : 0.0f; });
        case Combination::greater:
            return body([](float a, float b) { return a > b ? 1.0f : 0.0f; });
    }
}

// The second operand is `columns`, of the first's width or of one, or without them `constant`.
void combine(Program& program, const std::string& name, Columns first,
             std::optional<Columns> columns, float constant, Columns output) {
    const auto kind = named<Combination>(name, {"add", "subtract", "multiply", "less", "greater"},
                                         "unknown combination");
    const Place a = place_of(program, first), out = place_of(program, output, a.size);
    std::optional<Place> b;
    if (columns) b = place_of(program, *columns, (*columns)[3] == 1 ? 1 : a.size);
    add_operator(program, [=](Step& step) {
        step.each_token([&](int t) {
            const float *x = step.at(a, t), *y = b ? step.at(*b, t) : &constant;
            float* result = step.at(out, t);
            with_combination(kind, [&](auto function) {
                if (b && b->size > 1)
                    std::transform(x, x + a.size, y, result, function);
                else
                    std::transform(x, x + a.size, result,
                                   [function, same = *y](float v) { return function(v, same); });
            });
        });
    });
}

void copy(Program& program, Columns input, Columns output) {
    const Place x = place_of(program, input), out = place_of(program, output, x.size);
    add_operator(program, [=](Step& step) {
        step.each_token(
            [&](int t) { std::memmove(step.at(out, t), step.at(x, t), x.size * sizeof(float)); });
    });
}

void where(Program& program, Columns condition, Columns chosen, Vector other, Columns output) {
    const Place flags = place_of(program, condition, size_of(other.size()));
    const Place x = place_of(program, chosen, flags.size), out = place_of(program, output, x.size);
    add_operator(program, [=](Step& step) {
        step.each_token([&](int t) {
            const float *flag = step.at(flags, t), *value = step.at(x, t);
            float* result = step.at(out, t);
            for (int c = 0; c < x.size; ++c) result[c] = flag[c] != 0 ? value[c] : other.data()[c];
        });
    });
}

// Flags the sparse tokens.
void flag_sparse(Program& program, Columns output) {
    const Place out = place_of(program, output, 1);
    add_operator(program, [=](Step& step) {
        for (int t = 0; t < step.tokens; ++t) *step.at(out, t) = step.sparse[t];
    });
}

// Of each of the vectors that lie side by side in a token's row. The output may be the input.
void norm(Program& program, Vector weight, std::optional<Vector> bias, float eps, Columns input,
          Columns output) {
    const Norm view = norm_of(weight, bias, eps);
    const Place x = place_of(program, input), out = place_of(program, output, x.size);
    require(x.size % view.size == 0, "the norm does not fit its input");
    add_operator(program, [=, held = std::pair(weight, bias)](Step& step) {
        normalize(step.cpu, view, step.values(x), x.size / view.size, step.tokens, step.at(out),
                  out.stride);
    });
}

void activate_gates(Program& program, const std::string& name, float threshold, Columns gates,
                    std::optional<Columns> ups, Columns output) {
    const Place gate = place_of(program, gates), out = whole_place_of(program, output, gate.size);
    const Gates view = gates_of(name, threshold, gate.size);
    std::optional<Place> up;
    if (ups) up = place_of(program, *ups, gate.size);
    add_operator(program, [=](Step& step) {
        activate(step.cpu, view, step.values(gate), up ? step.values(*up) : Values{}, step.tokens,
                 step.at(out));
    });
}

// Adds each column's flags to its total.
void count_firings(Program& program, Columns fired, Array<int64_t, 1> totals) {
    const Place flags = place_of(program, fired, size_of(totals.size()));
    add_operator(program, [=](Step& step) {
        const Timed timed(step.cpu, Stage::vectors);
        for (int t = 0; t < step.tokens; ++t) {
            const float* flag = step.at(flags, t);
            for (int c = 0; c < flags.size; ++c) totals.data()[c] += flag[c] != 0;
        }
    });
}

void count_ruled_out(Program& program, Columns neurons) {
    const Place flags = whole_place_of(program, neurons, 0);
    add_operator(program, [=](Step& step) {
        step.ruled_out += std::count(step.at(flags), step.at(flags, step.tokens), 1.0f);
    });
}

}  // namespace

void bind_elementwise(nb::class_<Program>& program) {
    using namespace nb::literals;
    program.def("combine", combine, "kind"_a, "a"_a, "b"_a.none(), "constant"_a, "out"_a)
        .def("copy", copy)
        .def("where", where)
        .def("flag_sparse", flag_sparse)
        .def("norm", norm, "weight"_a, "bias"_a.none(), "eps"_a, "x"_a, "out"_a)
        .def("activate", activate_gates, "activation"_a, "threshold"_a, "gate"_a, "up"_a.none(),
             "out"_a)
        .def("count_firings", count_firings, "fired"_a, "totals"_a.noconvert())
        .def("count_ruled_out", count_ruled_out);
}

}  // namespace hotcold
