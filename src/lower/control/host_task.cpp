#include "lower/control/host_task.h"

#include <algorithm>

#include "base/check.h"

namespace ingot {
namespace {

// A record is: its length; (kind, count) for each port; (dtype, rank, sizes...) for each tensor.
std::optional<ResultLayout> parse(std::span<const std::int64_t> record, int port_count,
                                  const std::string& name, Symbols& symbols) {
  std::size_t next = 0;
  const auto has = [&](std::int64_t fields) { return fields >= 0 && fields <= std::ssize(record) - next; };
  const auto fixed = [&] { return symbols.add_value(text("{}.form", name), record[next++]).fix(); };
  if (!has(1 + 2 * port_count)) return std::nullopt;
  fixed();
  ResultLayout layout;
  for (int i = 0; i < port_count; ++i) {
    layout.ports.push_back({static_cast<Port::Kind>(fixed()), static_cast<int>(fixed())});
  }
  for (const Port& port : layout.ports) {
    for (int item = 0; item < port.count; ++item) {
      const std::optional<DType> dtype = has(2) ? dtype_from_onnx(fixed()) : std::nullopt;
      const std::int64_t rank = dtype ? fixed() : -1;
      if (!has(rank)) return std::nullopt;
      TensorType& type = layout.types.emplace_back(TensorType{*dtype, {}});
      while (type.rank() < rank) {
        if (record[next] < 0) return std::nullopt;
        type.shape.push_back(
            symbols.add_size(text("{}.{}.{}", name, layout.types.size() - 1, type.rank()), record[next++]));
      }
    }
  }
  return has(1) ? std::nullopt : std::optional(layout);
}

}  // namespace

std::vector<std::int64_t> encode_results(std::span<const Port> ports, std::span<const Tensor> tensors) {
  std::vector<std::int64_t> record = {0};
  for (const Port& port : ports)
    record.insert(record.end(), {static_cast<std::int64_t>(port.kind), port.count});
  for (const Tensor& tensor : tensors) {
    record.insert(record.end(), {static_cast<std::int64_t>(tensor.dtype()), tensor.rank()});
    record.insert(record.end(), tensor.shape().begin(), tensor.shape().end());
  }
  record[0] = std::ssize(record);
  return record;
}

std::optional<ResultLayout> decode_results(std::span<const std::int64_t> observed, int port_count,
                                           const std::string& name, Symbols& symbols) {
  if (observed.empty() || observed[0] < 0 || observed[0] > std::ssize(observed)) return std::nullopt;
  const auto record = observed.first(observed[0]);
  Symbols trial;
  return parse(record, port_count, name, trial) ? parse(record, port_count, name, symbols) : std::nullopt;
}

}  // namespace ingot
