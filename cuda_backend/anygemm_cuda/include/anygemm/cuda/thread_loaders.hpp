// Loaders in which threads fill a stage from an operand. Both CUDA mainloops use them:
//   load = Loader::open(operand, tile, rows, thread);  load(slab, stage);  Loader::arrive(barrier)
#pragma once

#include "async_loaders.hpp"
#include "realigning_loader.hpp"
#include "register_loaders.hpp"
