#pragma once

#define MIGRAPHX_C_EXPORT __attribute__((visibility("default")))
