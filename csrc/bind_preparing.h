// The operators that only preparing a model uses, checked.
#pragma once

#include "bind_checks.h"

namespace hotcold {

void bind_preparing(nb::class_<Cpu>& cpu);

}  // namespace hotcold
