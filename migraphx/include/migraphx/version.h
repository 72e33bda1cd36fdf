/* The release of MIGraphX whose API this is. */
#pragma once

#define MIGRAPHX_VERSION_MAJOR 2
#define MIGRAPHX_VERSION_MINOR 16
#define MIGRAPHX_VERSION_PATCH 0
#define MIGRAPHX_VERSION_TWEAK "ingot"
#define MIGRAPHX_SO_MAJOR_VERSION 2016000
