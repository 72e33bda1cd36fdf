#pragma once

#include "ingot/error.h"
#include "ingot/linalg.h"
#include "ingot/log.h"
#include "ingot/model.h"
#include "ingot/model_builder.h"
#include "ingot/model_node.h"
#include "ingot/options.h"
#include "ingot/program.h"
#include "ingot/quantize.h"
#include "ingot/tensor.h"
