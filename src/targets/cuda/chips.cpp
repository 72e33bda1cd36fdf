#include "targets/cuda/chips.h"

#include "base/check.h"

namespace ingot::cuda {
namespace {

struct KnownChip {
  int capability;
  int sms;
  int shared_kilobytes_per_sm;
  double teraflops;
  double terabytes_per_second;
};

constexpr KnownChip known_chips[] = {
    {80, 108, 164, 312, 2.0},    // A100
    {86, 72, 100, 125, 0.6},     // A10
    {87, 16, 164, 43, 0.2},      // Jetson AGX Orin
    {89, 142, 100, 362, 0.86},   // L40S
    {90, 132, 228, 989, 3.35},   // H100
    {100, 148, 228, 2250, 8.0},  // B200
    {103, 160, 228, 2250, 8.0},  // B300
    {110, 20, 228, 258, 0.27},   // Jetson AGX Thor
    {120, 170, 100, 209, 1.79},  // RTX 5090
    {121, 48, 100, 125, 0.27},   // DGX Spark
};

constexpr int hopper = 90;

}  // namespace

gpu::Chip chip_of_capability(int capability) {
  const KnownChip* nearest = nullptr;
  for (const KnownChip& known : known_chips) {
    if (known.capability <= capability) nearest = &known;
  }
  if (nearest == nullptr)
    fail<DeviceError>("the GPU is an sm_{}, but Ingot needs sm_{} or later", capability,
                      known_chips[0].capability);
  // Hopper's own instructions exist only in its "a" variant. The driver keeps a kilobyte of each block's
  // memory.
  return {.architecture = text("sm_{}{}", capability, capability == hopper ? "a" : ""),
          .wave_size = 32,
          .sms = nearest->sms,
          .shared_bytes_per_block = (nearest->shared_kilobytes_per_sm - 1) << 10,
          .shared_bytes_per_sm = nearest->shared_kilobytes_per_sm << 10,
          .tensor_cores = gpu::TensorCores::mma_sync,
          .fast_tf32 = capability == 80 || capability == hopper || capability / 10 == 10,
          .fp8_tensor_cores = capability >= 89,
          .fp8_attention = capability == hopper,
          .interleaves_codes = capability == hopper,
          .pdl = capability >= hopper,
          .cooperative_launch = true,
          .flops_per_second = nearest->teraflops * 1e12,
          .bytes_per_second = nearest->terabytes_per_second * 1e12};
}

gpu::Chip chip_named(std::string_view architecture) {
  std::vector<std::string> names;
  for (const KnownChip& known : known_chips) {
    const gpu::Chip chip = chip_of_capability(known.capability);
    names.push_back(text("sm_{}", known.capability));
    if (architecture == names.back() || architecture == chip.architecture) return chip;
  }
  fail<OptionError>("the chip of target 'cuda:{}' is unknown: it must be one of {}", architecture,
                    join(names));
}

}  // namespace ingot::cuda
