#include "llm/generation/cache_size.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <fstream>
#include <limits>
#include <string>

#include "base/check.h"
#include "targets/cuda/addresses.h"
#include "targets/gpu/device/gpu_device.h"
#include "targets/hip/hip_driver.h"

namespace ingot::llm {
namespace {

struct Defaults {
  std::int64_t rows;
  /// Enough for the products to run near their peak, and few enough that a prompt holds no stream up for
  /// long. Scratch and the cache's undo log grow with it.
  std::int64_t step_tokens;
  /// The cache is made for these, or for one whole context if that is more.
  std::int64_t cache_tokens;
  /// The part of the memory beside the weights that it may take unasked.
  double share;
};
constexpr Defaults host_defaults = {64, 256, 16 << 10, 0.25};
constexpr Defaults gpu_defaults = {1024, 2048, 1 << 20, 0.7};
/// The part that it takes if it is asked to. The rest is for logits, scratch and tuning.
constexpr double greatest_share = 0.9;
/// With so many bytes left over, a GPU takes larger steps under load.
constexpr std::int64_t room_for_large_steps = std::int64_t{12} << 30;
/// The cache must then hold so many large steps.
constexpr std::int64_t fewest_large_steps = 6;
/// A nearly full GPU takes smaller steps, down to this, so that their undo log leaves room for scratch.
constexpr std::int64_t smallest_step = 64;

/// The number after `label` in a file of words, or with no label its first.
std::optional<std::int64_t> number_in(const char* file, std::string_view label = "") {
  std::ifstream words(file);
  for (std::string word; word != label && words >> word;) continue;
  std::int64_t number = 0;
  return words >> number ? std::optional(number) : std::nullopt;
}

std::int64_t free_host_memory() {
  const auto kibibytes = number_in("/proc/meminfo", "MemAvailable:");
  const std::int64_t bytes = kibibytes ? *kibibytes << 10 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  if (const auto limit = number_in("/sys/fs/cgroup/memory.max"))
    return std::min(bytes, *limit - number_in("/sys/fs/cgroup/memory.stat", "anon").value_or(0));
  if (const auto limit = number_in("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    return std::min(bytes, *limit - number_in("/sys/fs/cgroup/memory/memory.stat", "total_rss").value_or(0));
  return bytes;
}

/// Keeps the four leading bits. Kernels are compiled for a number of pages, which must not follow every
/// change in the free memory.
std::int64_t rounded_down(std::int64_t pages) {
  const int dropped = std::max<int>(std::bit_width<std::uint64_t>(pages), 4) - 4;
  return pages >> dropped << dropped;
}

}  // namespace

std::int64_t free_memory(Device* device) {
  auto* gpu = dynamic_cast<gpu::GpuDevice*>(device);
  if (gpu == nullptr || gpu->platform() == "sim") return free_host_memory();
  const gpu::OnDevice scope(gpu->driver());
  return gpu->idle_bytes() + (gpu->platform() == "cuda" ? cuda::free_memory() : hip::free_memory());
}

Capacity choose_capacity(const Decoder& decoder, std::int64_t page_size, const LLMOptions& options,
                         bool on_gpu, std::int64_t free_bytes) {
  const Defaults& defaults = on_gpu ? gpu_defaults : host_defaults;
  const auto pages_in = [&](std::int64_t bytes) {
    return std::clamp<std::int64_t>(bytes / decoder.bytes_per_page - 1, 0,
                                    std::numeric_limits<Page>::max() - 1);
  };
  const auto pages_in_share = [&](double share) {
    return pages_in(std::lround(share * static_cast<double>(free_bytes - decoder.weight_bytes)));
  };
  const std::int64_t context_pages = divide_up(decoder.max_context, page_size);
  const std::int64_t least = options.max_context ? context_pages : 1;
  const std::string need =
      text("a KV cache for {} tokens takes {} bytes", options.max_context.value_or(page_size),
           checked_mul(least + 1, decoder.bytes_per_page));
  if (options.memory_limit && pages_in(*options.memory_limit) < least)
    fail<OutOfMemoryError>("memory_limit is {}, but {}", *options.memory_limit, need);
  if (pages_in_share(greatest_share) < least) {
    fail<OutOfMemoryError>(
        "the {} has {} bytes of memory free, but the weights take {} and {}: try a narrower precision{}",
        on_gpu ? "GPU" : "host", free_bytes, decoder.weight_bytes, need,
        options.max_context ? " or a shorter max_context" : "");
  }
  const std::int64_t wanted =
      options.memory_limit
          ? std::min(pages_in(*options.memory_limit), rounded_down(pages_in_share(greatest_share)))
          : std::min(std::max(context_pages, defaults.cache_tokens / page_size),
                     rounded_down(pages_in_share(defaults.share)));
  const std::int64_t spare =
      free_bytes - decoder.weight_bytes - std::max(wanted, least) * decoder.bytes_per_page;
  const std::int64_t large_step = 4 * defaults.step_tokens;
  const bool has_room = on_gpu && spare >= room_for_large_steps &&
                        large_step * decoder.undo_bytes_per_token <= spare / 3 &&
                        std::max(wanted, least) * page_size >= fewest_large_steps * large_step;
  std::int64_t tokens = has_room ? large_step : defaults.step_tokens;
  while (on_gpu && tokens > smallest_step && tokens * decoder.undo_bytes_per_token > spare / 2) tokens /= 2;
  const std::int64_t rows = std::min((has_room ? 2 : 1) * defaults.rows, tokens / 2);
  return {.pages = std::clamp(wanted, least, checked_mul(rows, context_pages)),
          .page_size = page_size,
          .rows = rows,
          .tokens = tokens,
          .quiet_tokens = std::min(tokens, defaults.step_tokens)};
}

}  // namespace ingot::llm
