#include "fixtures.h"

#include <unistd.h>

#include "ingot/log.h"

namespace ingot::testing {

std::shared_ptr<Graph> branching_graph(bool symbolic_rows) {
  auto graph = std::make_shared<Graph>();
  Builder b(*graph);
  const Dim rows = symbolic_rows ? graph->symbols()->add_size("rows", 10) : Dim(10);
  const Value x = graph->add_input({DType::f32, {rows, 24}}, "x");
  // Scans keep the small loops from becoming one chain.
  const Value by_row = b.slice(b.emit(op::Scan{Combine::max}, {x}), 1, 23, 1);
  const Value by_column = b.emit(op::Scan{Combine::sum}, {b.reduce(Combine::sum, x, {0})});
  const Value y = b.add(b.mul(by_row, by_column), b.constant(random_tensor(DType::f32, {24}, 1)));
  graph->set_outputs({y, b.reduce(Combine::sum, b.emit(op::Scan{Combine::max}, {y}), {0, 1})});
  graph->tidy();
  return graph;
}

bool same_bits(const std::vector<Tensor>& a, const std::vector<Tensor>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const Tensor& x, const Tensor& y) {
    return x.shape() == y.shape() && std::memcmp(x.dense().data(), y.dense().data(), x.bytes()) == 0;
  });
}

EmptyCache::EmptyCache() : folder(std::filesystem::temp_directory_path() / text("ingot-cache-{}", getpid())) {
  std::filesystem::create_directories(folder);
  setenv("INGOT_CACHE_DIR", folder.c_str(), 1);
}

EmptyCache::~EmptyCache() {
  setenv("INGOT_CACHE_DIR", usual_.c_str(), 1);
  std::filesystem::remove_all(folder);
}

CapturedLog::CapturedLog() {
  set_log_sink([this](LogLevel, const std::string& line) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    lines += line + "\n";
  });
}

CapturedLog::~CapturedLog() { set_log_sink(nullptr); }

}  // namespace ingot::testing
