#include "targets/hip/chips.h"

namespace ingot::hip {
namespace {

using enum Generation;

constexpr KnownChip known_chips[] = {
    {"gfx908", cdna1, 600, 603, 120, 8, 185, 1.2},     // MI100
    {"gfx90a", cdna2, 600, 603, 110, 8, 191, 1.6},     // Half of an MI250X
    {"gfx942", cdna3, 600, 603, 304, 256, 1307, 5.3},  // MI300X
    {"gfx950", cdna4, 700, 700, 256, 256, 2500, 8.0},  // MI355X
    {"gfx1030", rdna2, 600, 0, 40, 128, 46, 0.51},     // RX 6900 XT
    {"gfx1031", rdna2, 600, 0, 20, 96, 26, 0.38},      // RX 6700 XT
    {"gfx1032", rdna2, 600, 0, 16, 32, 21, 0.26},      // RX 6600 XT
    {"gfx1033", rdna2, 600, 0, 4, 1, 3.2, 0.09},       // Steam Deck
    {"gfx1034", rdna2, 600, 0, 8, 16, 12, 0.14},       // RX 6500 XT
    {"gfx1035", rdna2, 600, 0, 6, 2, 7, 0.08},         // 680M
    {"gfx1036", rdna2, 600, 0, 1, 1, 1.1, 0.08},       // 610M, and in desktop Ryzens
    {"gfx1100", rdna3, 600, 603, 48, 96, 123, 0.96},   // RX 7900 XTX
    {"gfx1101", rdna3, 600, 603, 30, 64, 75, 0.62},    // RX 7800 XT
    {"gfx1102", rdna3, 600, 0, 16, 32, 43, 0.29},      // RX 7600
    {"gfx1103", rdna3, 600, 0, 6, 2, 17, 0.09},        // 780M
    {"gfx1150", rdna3, 600, 700, 8, 2, 24, 0.12},      // 890M
    {"gfx1151", rdna3, 600, 700, 20, 32, 59, 0.26},    // 8060S
    {"gfx1152", rdna3, 600, 0, 4, 1, 12, 0.12},        // 860M
    {"gfx1153", rdna3, 600, 0, 2, 1, 6, 0.09},         // 840M
    {"gfx1200", rdna4, 604, 604, 16, 32, 103, 0.32},   // RX 9060 XT
    {"gfx1201", rdna4, 604, 604, 32, 64, 195, 0.64},   // RX 9070 XT
};

}  // namespace

gpu::Chip KnownChip::chip() const {
  const bool is_rdna = generation >= rdna2;
  const int shared_bytes = (generation == cdna4 ? 160 : 64) << 10;
  return {.architecture = std::string(architecture),
          .wave_size = is_rdna ? 32 : 64,
          .sms = sms,
          .shared_bytes_per_block = shared_bytes,
          .shared_bytes_per_sm = is_rdna ? 2 * shared_bytes : shared_bytes,
          .tensor_cores = generation == rdna2 ? gpu::TensorCores::none
                          : is_rdna           ? gpu::TensorCores::wmma
                                              : gpu::TensorCores::mfma,
          .repeats_operands = generation == rdna3,
          .fp8_tensor_cores = generation == cdna3 || generation == cdna4 || generation == rdna4,
          .fp8_is_fnuz = generation == cdna3,
          .async_copies = false,
          .direct_loads = generation == cdna4,
          .converts_codes = generation == cdna4,
          .flops_per_second = teraflops * 1e12,
          .bytes_per_second = terabytes_per_second * 1e12};
}

std::string KnownChip::generation_flag() const {
  constexpr const char* macros[] = {"CDNA=1", "CDNA=2", "CDNA=3", "CDNA=4", "RDNA=2", "RDNA=3", "RDNA=4"};
  return std::string("-DINGOT_") + macros[static_cast<int>(generation)];
}

const KnownChip* find_chip(std::string_view architecture) {
  for (const KnownChip& known : known_chips) {
    if (known.architecture == architecture.substr(0, architecture.find(':'))) return &known;
  }
  return nullptr;
}

std::vector<std::string_view> known_architectures() {
  std::vector<std::string_view> names;
  for (const KnownChip& known : known_chips) names.push_back(known.architecture);
  return names;
}

}  // namespace ingot::hip
