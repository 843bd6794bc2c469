// The recurrent mixers' own weights as Python gives them, checked.
#pragma once

#include "bind_program.h"

namespace hotcold {

void bind_recurrent(nb::module_& module, nb::class_<Cpu>& cpu, nb::class_<Program>& program);

}  // namespace hotcold
