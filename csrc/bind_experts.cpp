#include "bind_experts.h"

namespace hotcold {
namespace {

enum class Scoring { softmax, sigmoid };

// A copy, so that it cannot change after the check.
std::vector<int32_t> checked_picks(const void* picked, size_t count, size_t experts) {
    const auto* first = static_cast<const int32_t*>(picked);
    std::vector<int32_t> numbers(first, first + count);
    for (int32_t number : numbers)
        require(number >= -1 && number < int(experts), "there is no such expert");
    return numbers;
}

void route_tokens(Cpu& cpu, const OwnedRouter& router, Input x, Array<int32_t, 2> experts,
                  Output weights) {
    const int tokens = tokens_of(x, router.rows->length, weights, router.picks);
    require(experts.shape(0) == weights.shape(0) && experts.shape(1) == weights.shape(1),
            "the experts must have the weights' shape");
    require(size_t(tokens) * router.rows->count <= kMostElements, "too many tokens");
    Running running(cpu);
    route(cpu, router, x.data(), tokens, experts.data(), weights.data());
}

void mix_experts(Cpu& cpu, const OwnedExperts& experts, Input x, Array<const int32_t, 2> picked,
                 Input weights, std::array<std::array<float, 3>, 2> cutoffs,
                 Array<const bool, 1> sparse, Output out, bool add) {
    const int tokens = tokens_of(x, experts.width, out, experts.width);
    require(sparse.size() == size_t(tokens), "sparse needs one flag a token");
    require(picked.shape(0) == size_t(tokens) && weights.shape(0) == size_t(tokens) &&
                picked.shape(1) == weights.shape(1),
            "the picks and their weights need one row a token, of one length");
    const int count = size_of(picked.shape(1));
    require(picked.size() * experts.width <= kMostElements, "too many picks");
    const auto numbers = checked_picks(picked.data(), picked.size(), experts.each.size());
    Running running(cpu);
    mix(cpu, experts, cutoffs_of_experts(cutoffs), x.data(), tokens,
        {numbers.data(), weights.data(), count}, sparse.data(), add, out.data());
}

// In a program, the picks are int32s in the room of floats.
void add_route(Program& program, const OwnedRouter& router, Columns input, Columns numbers,
               Columns shares) {
    const Place x = whole_place_of(program, input, router.rows->length);
    const Place picked = whole_place_of(program, numbers, router.picks);
    const Place weights = whole_place_of(program, shares, router.picks);
    add_operator(program, [=, &router](Step& step) {
        route(step.cpu, router, step.at(x), step.tokens,
              reinterpret_cast<int32_t*>(step.at(picked)), step.at(weights));
    });
}

void add_mix(Program& program, const OwnedExperts& experts,
             std::array<std::array<float, 3>, 2> cutoffs, Columns input, Columns numbers,
             Columns shares, Columns output, bool add) {
    const Place x = whole_place_of(program, input, experts.width);
    const Place picked = whole_place_of(program, numbers, 0);
    const Place weights = whole_place_of(program, shares, picked.size);
    const Place out = whole_place_of(program, output, experts.width);
    add_operator(program, [=, &experts](Step& step) {
        const size_t count = size_t(step.tokens) * picked.size;
        require(count * experts.width <= kMostElements, "too many picks");
        const auto checked = checked_picks(step.at(picked), count, experts.each.size());
        mix(step.cpu, experts, cutoffs_of_experts(cutoffs), step.at(x), step.tokens,
            {checked.data(), step.at(weights), picked.size}, step.sparse, add, step.at(out));
    });
}

void count_picks(Program& program, Columns numbers, Array<int64_t, 1> totals) {
    const Place picked = whole_place_of(program, numbers, 0);
    const int experts = size_of(totals.size());
    add_operator(program, [=](Step& step) {
        const size_t count = size_t(step.tokens) * picked.size;
        for (const int32_t number : checked_picks(step.at(picked), count, experts))
            if (number >= 0) ++totals.data()[number];
    });
}

void place_expert(Cpu& cpu, OwnedExperts& experts, size_t number,
                  std::optional<std::pair<Site, Site>> sites) {
    // Declared before the lock, so that the old arrays are let go of with the GIL held.
    OwnedExperts::Sites held;
    if (sites) held = std::make_unique<std::pair<Site, Site>>(std::move(*sites));
    Running running(cpu);
    experts.exchange(number, held);
}

}  // namespace

OwnedRouter::OwnedRouter(const OwnedRows& matrix, std::optional<Vector> preferences,
                         size_t pick_count, const std::string& scoring, bool renormalized,
                         float weight_scale, std::optional<Vector> biases, size_t group_count,
                         size_t kept_count)
    : Router(), rows_(matrix), preference_(preferences), bias_(biases) {
    require(rows_.format == Format::f16, "a router's rows must be f16");
    require(size_of(pick_count) <= rows_.count, "a token cannot pick more experts than there are");
    require(!preference_ || preference_->size() == size_t(rows_.count),
            "the preference needs one entry an expert");
    require(!bias_ || bias_->size() == size_t(rows_.count), "the bias needs one entry an expert");
    groups = size_of(group_count), kept_groups = size_of(kept_count);
    require(rows_.count % groups == 0 && kept_groups <= groups &&
                int(pick_count) <= rows_.count / groups * kept_groups,
            "the groups do not fit the experts and the picks");
    rows = &rows_;
    bias = bias_ ? bias_->data() : nullptr;
    preference = preference_ ? preference_->data() : nullptr;
    picks = int(pick_count);
    sigmoid =
        named<Scoring>(scoring, {"softmax", "sigmoid"}, "unknown scoring") == Scoring::sigmoid;
    renormalize = renormalized;
    scale = weight_scale;
}

OwnedExperts::OwnedExperts(size_t count, size_t model_width, size_t neurons, bool gated,
                           const std::string& activation, float threshold)
    : Experts(), sites_(size_of(count)) {
    each.resize(count);
    width = size_of(model_width);
    gates = gates_of(activation, threshold, neurons);
    halves = gated ? 2 * gates.size : gates.size;
}

void OwnedExperts::exchange(size_t number, Sites& sites) {
    require(number < each.size(), "there is no such expert");
    const auto view = [](const Site& site, int inputs, int outputs) {
        require(site.rows.count == inputs && site.rows.length == outputs,
                "an expert does not have its layer's shape");
        return ExpertSite{&site.rows, site.selector({}, nullptr), site.bias.data()};
    };
    std::array<ExpertSite, 2> views = {};
    if (sites) views = {view(sites->first, width, halves), view(sites->second, gates.size, width)};
    each[number] = views;
    sites_[number].swap(sites);
}

std::array<ExpertCutoff, 2> cutoffs_of_experts(const std::array<std::array<float, 3>, 2>& cutoffs) {
    return {{{cutoffs[0][0], cutoffs[0][2]}, {cutoffs[1][0], cutoffs[1][2]}}};
}

void bind_experts(nb::module_& module, nb::class_<Cpu>& cpu, nb::class_<Program>& program) {
    using namespace nb::literals;
    nb::class_<OwnedRouter>(module, "Router")
        .def(nb::init<const OwnedRows&, std::optional<Vector>, size_t, const std::string&, bool,
                      float, std::optional<Vector>, size_t, size_t>(),
             "rows"_a, "preference"_a.none(), "picks"_a, "scoring"_a, "renormalize"_a, "scale"_a,
             "bias"_a = nb::none(), "groups"_a = 1, "kept_groups"_a = 1);
    nb::class_<OwnedExperts>(module, "Experts")
        .def(nb::init<size_t, size_t, size_t, bool, const std::string&, float>(), "count"_a,
             "width"_a, "neurons"_a, "gated"_a, "activation"_a, "threshold"_a);
    cpu.def("place", place_expert, "experts"_a, "number"_a, "sites"_a.none());
    // An output that was converted would be a copy, and its results lost.
    cpu.def("route", route_tokens, "router"_a, "x"_a, "experts"_a.noconvert(),
            "weights"_a.noconvert());
    cpu.def("mix", mix_experts, "experts"_a, "x"_a, "picked"_a, "weights"_a, "cutoffs"_a,
            "sparse"_a, "out"_a.noconvert(), "add"_a);
    program.def("route", add_route, nb::keep_alive<1, 2>())
        .def("mix", add_mix, nb::keep_alive<1, 2>())
        .def("count_picks", count_picks, "picked"_a, "totals"_a.noconvert());
}

}  // namespace hotcold
