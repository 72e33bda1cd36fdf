#include "compiler/plan_form.h"

#include <cstdint>
#include <string_view>
#include <utility>

#include "base/hash.h"
#include "ir/op_dims.h"

namespace ingot::compiler {
namespace {

/// A sequence of fields, which no other sequence gives the bytes of.
class Record {
 public:
  void add_number(std::int64_t number) {
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
  }
  void add_text(std::string_view text) {
    add_number(std::ssize(text));
    bytes_ += text;
  }
  void add_dim(const Dim& dim) {
    add_number(dim.sample());
    add_text(dim.is_constant() ? "" : exact_text(dim));
  }
  void add_values(const std::vector<Value>& values) {
    add_number(std::ssize(values));
    for (const Value& value : values) {
      add_number(value.node->id);
      add_number(value.index);
    }
  }
  void add_types(const std::vector<TensorType>& types) {
    add_number(std::ssize(types));
    for (const TensorType& type : types) {
      add_number(static_cast<int>(type.dtype));
      add_number(type.rank());
      for (const Dim& dim : type.shape) add_dim(dim);
    }
  }

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

}  // namespace

PlanForm::PlanForm(std::span<const std::shared_ptr<const Graph>> stages,
                   std::shared_ptr<const Symbols> symbols)
    : symbols_(std::move(symbols)) {
  Record record;
  record.add_number(symbols_->count());
  for (const std::int64_t sample : symbols_->samples()) record.add_number(sample);
  record.add_number(std::ssize(symbols_->guards()));
  for (const Guard& guard : symbols_->guards()) {
    record.add_number(static_cast<int>(guard.relation));
    record.add_dim(guard.dim);
  }
  for (const auto& graph : stages) {
    record.add_number(std::ssize(graph->nodes()));
    for (const auto& node : graph->nodes()) {
      record.add_number(static_cast<int>(node->op.index()));
      record.add_text(*node->origin);
      record.add_values(node->inputs);
      record.add_types(node->types);
      const auto* constant = node->as<op::Constant>();
      if (constant == nullptr) {
        for_each_dim(ops_.emplace_back(node->op), [&](Dim& dim) {
          record.add_dim(dim);
          dim = dim.sample();
        });
      } else if (constant->value.elements() == 1) {
        // It becomes a literal in a kernel's source.
        const Tensor number = constant->value.read();
        record.add_text({number.data_as<char>(), static_cast<std::size_t>(number.bytes())});
      }
    }
    record.add_values(graph->inputs());
    record.add_values(graph->outputs());
  }
  digest_ = digest(record.bytes());
}

}  // namespace ingot::compiler
