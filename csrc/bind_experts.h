// Routers and experts as Python gives them, checked.
#pragma once

#include "bind_program.h"
#include "bind_rows.h"
#include "experts.h"

namespace hotcold {

// The views, with what they point into kept alive.
struct OwnedRouter : Router {
    OwnedRouter(const OwnedRows& matrix, std::optional<Vector> preferences, size_t pick_count,
                const std::string& scoring, bool renormalized, float weight_scale,
                std::optional<Vector> biases, size_t group_count, size_t kept_count);
    OwnedRouter(const OwnedRouter&) = delete;

private:
    OwnedRows rows_;
    std::optional<Vector> preference_, bias_;
};

struct OwnedExperts : Experts {
    using Sites = std::unique_ptr<std::pair<Site, Site>>;

    // None of them is in memory yet.
    OwnedExperts(size_t count, size_t model_width, size_t neurons, bool gated,
                 const std::string& activation, float threshold);
    OwnedExperts(const OwnedExperts&) = delete;

    // Exchanges an expert's sites, which may be null, for those that it had.
    void exchange(size_t number, Sites& sites);

private:
    std::vector<Sites> sites_;
};

// A cutoff from Python is a threshold, a limit, which experts do not have, and a fine threshold.
std::array<ExpertCutoff, 2> cutoffs_of_experts(const std::array<std::array<float, 3>, 2>& cutoffs);

void bind_experts(nb::module_& module, nb::class_<Cpu>& cpu, nb::class_<Program>& program);

}  // namespace hotcold
