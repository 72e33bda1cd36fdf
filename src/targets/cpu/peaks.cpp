// The roofline of a profile, from the measured peaks of the GEMM microkernel and of memcpy.
#include "targets/cpu/peaks.h"

#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>

#include "base/parallel.h"

namespace ingot::cpu {
namespace {

struct Peaks {
  double flops_per_second = 0;
  double bytes_per_second = 0;
};

double least_seconds(const std::function<void()>& work) {
  constexpr int tries = 5;
  double least = std::numeric_limits<double>::infinity();
  for (int i = 0; i < tries; ++i) {
    const auto begin = std::chrono::steady_clock::now();
    work();
    least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - begin).count());
  }
  return least;
}

double arithmetic_rate(const Routines& routines, int threads) {
  constexpr std::int64_t repeats = 2000;
  const std::int64_t m = 2 * routines.panel_rows;
  const std::int64_t n = routines.panel_width;
  const std::int64_t k = 4096 / n;
  const double seconds = least_seconds([&] {
    parallel_for(threads, 1, [&](std::int64_t begin, std::int64_t end) {
      const Tensor a = Tensor::zeros(DType::f32, {m, k});
      const Tensor b = Tensor::zeros(DType::f32, {k, n});
      const Tensor out = Tensor::empty(DType::f32, {m, n});
      for (std::int64_t i = begin * repeats; i < end * repeats; ++i)
        routines.multiply_floats({a.data(), k, b.data(), out.data(), n, m, n, k});
    });
  });
  return static_cast<double>(2 * m * n * k * repeats * threads) / seconds;
}

double memory_rate() {
  constexpr std::int64_t bytes = 128 << 20;
  const Tensor from = Tensor::empty(DType::u8, {bytes});
  const Tensor to = Tensor::empty(DType::u8, {bytes});
  std::memset(from.data(), 1, bytes);
  return 2.0 * bytes / least_seconds([&] {
           parallel_for(bytes, 1 << 20, [&](std::int64_t begin, std::int64_t end) {
             std::memcpy(to.data_as<char>() + begin, from.data_as<char>() + begin, end - begin);
           });
         });
}

Peaks peaks_of(const Routines& routines) {
  static std::mutex mutex;
  static std::map<std::pair<const Routines*, int>, Peaks> known;
  const std::lock_guard lock(mutex);
  const int threads = omp_get_max_threads();
  Peaks& peaks = known[{&routines, threads}];
  if (peaks.flops_per_second == 0) peaks = {arithmetic_rate(routines, threads), memory_rate()};
  return peaks;
}

}  // namespace

double roofline_milliseconds(const Step& step, const Work& work, const Routines& routines) {
  const Peaks peaks = peaks_of(routines);
  const DType operand = step.op ? step.inputs[0].dtype : DType::f32;
  // A vector holds half as many doubles as floats. Bytes are multiplied four to a lane at best.
  const double relative_rate = operand == DType::f64                          ? 0.5
                               : is_integer(operand) && size_of(operand) == 1 ? 4
                                                                              : 1;
  return 1e3 * std::max(static_cast<double>(work.flops) / (peaks.flops_per_second * relative_rate),
                        static_cast<double>(work.bytes) / peaks.bytes_per_second);
}

}  // namespace ingot::cpu
