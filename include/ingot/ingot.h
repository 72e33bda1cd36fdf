#pragma once

#include "ingot/error.h"
#include "ingot/linalg.h"
#include "ingot/log.h"
#include "ingot/model.h"
#include "ingot/options.h"
#include "ingot/program.h"
#include "ingot/quantize.h"
#include "ingot/tensor.h"
