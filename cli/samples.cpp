#include "samples.h"

#include <fmt/core.h>

#include <algorithm>
#include <deque>

#include "arrays.h"
#include "ingot/error.h"

namespace ingot::cli {
namespace {

std::vector<Tensor> unstacked(const Tensor& array, const ValueInfo& input,
                              const std::filesystem::path& file) {
  if (!input.shape || array.rank() == 0) return {array};
  const Extents& sizes = array.shape();
  Extents shape(sizes.begin() + 1, sizes.end());
  std::int64_t count = sizes[0];
  if (shape.size() != input.shape->size()) {
    if (sizes.size() != input.shape->size() || input.shape->front().size.value_or(0) == 0) return {array};
    const std::int64_t batch = *input.shape->front().size;
    if (count % batch != 0) {
      throw InputError(fmt::format("'{}' has {} rows for '{}', which is not a whole number of batches of {}",
                                   file.string(), count, input.name, batch));
    }
    shape.insert(shape.begin(), batch);
    count /= batch;
  }
  if (array.elements() == 0) return {array};
  std::vector<Tensor> samples;
  for (std::int64_t i = 0; i < count; ++i)
    samples.push_back(array.strided(shape, {}, i * (array.elements() / count)));
  return samples;
}

std::deque<Inputs> samples_in(const std::filesystem::path& part, const std::vector<ValueInfo>& inputs) {
  const Inputs arrays = read_arrays(part, inputs);
  std::deque<Inputs> samples;
  for (const ValueInfo& input : inputs) {
    const auto array = arrays.find(input.name);
    if (array == arrays.end() && input.is_optional) continue;
    if (array == arrays.end())
      throw InputError(fmt::format("the sample '{}' lacks the input '{}'", part.string(), input.name));
    const std::vector<Tensor> items = unstacked(std::get<Tensor>(array->second), input, part);
    if (samples.empty()) samples.resize(items.size());
    if (items.size() != samples.size()) {
      throw InputError(fmt::format("'{}' holds {} samples of '{}', but {} of '{}'", part.string(),
                                   items.size(), input.name, samples.size(), samples[0].begin()->first));
    }
    for (std::size_t i = 0; i < items.size(); ++i) samples[i][input.name] = items[i];
  }
  return samples;
}

}  // namespace

std::function<std::optional<Inputs>()> read_samples(const std::vector<std::string>& paths,
                                                    const std::vector<ValueInfo>& inputs) {
  struct Unread {
    std::deque<std::filesystem::path> parts;
    std::deque<Inputs> samples;
  };
  const auto unread = std::make_shared<Unread>();
  for (const std::string& path : paths)
    std::ranges::copy(parts_of_set(path, inputs), std::back_inserter(unread->parts));
  return [unread, inputs]() -> std::optional<Inputs> {
    for (; unread->samples.empty(); unread->parts.pop_front()) {
      if (unread->parts.empty()) return std::nullopt;
      unread->samples = samples_in(unread->parts.front(), inputs);
    }
    Inputs sample = std::move(unread->samples.front());
    unread->samples.pop_front();
    return sample;
  };
}

}  // namespace ingot::cli
