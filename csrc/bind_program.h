// Programs as Python builds them. Shapes are checked as operators are added, and arrays as it runs.
#pragma once

#include "bind_checks.h"
#include "program.h"

namespace hotcold {

using Columns = std::array<size_t, 4>;  // a Place

// Notes the room that the columns take. `size` is their number, or 0 for any.
Place place_of(Program& program, const Columns& columns, size_t size = 0);
// The same for an operator that takes only whole rows.
Place whole_place_of(Program& program, const Columns& columns, size_t size);

void add_operator(Program& program, std::function<void(Step&)> body);

// The program's class, with `run` and the operators that have no other file.
nb::class_<Program> bind_program(nb::module_& module, nb::class_<Cpu>& cpu);
// Those on each token's values by themselves.
void bind_elementwise(nb::class_<Program>& program);

}  // namespace hotcold
