// One path. The build compiles this file once for each instruction set, with PATH as its name.
#include "attention.h"
#include "matmul.h"
#include "packing.h"
#include "probes.h"
#include "recurrence.h"
#include "sampling.h"

#define QUOTE(name) #name
#define NAME(name) QUOTE(name)

namespace nemo {
const Path PATH = {NAME(PATH), kLanes, kPanelColumns, normalize, scale, add_scaled, pack_panel, read_row,
                   prepared_floats, prepare, multiply, shrink, cache_token, attend, gate, convolve, scan, gated_norm, log_softmax,
                   sample, read_through, keep_multiplying};
}
