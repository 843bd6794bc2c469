// Selected trellis rows times a few tokens or many. Both ways give the same bits.
#pragma once

#include "dot_task.h"

namespace hotcold {

// Each sets the outputs of the trellis rows alone.
void trellis_dot_by_rows(Cpu& cpu, const DotTask& task);
void trellis_dot_by_panels(Cpu& cpu, const DotTask& task);

}  // namespace hotcold
