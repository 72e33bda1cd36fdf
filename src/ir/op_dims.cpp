#include "ir/op_dims.h"

#include "base/format.h"
#include "ir/polynomial.h"

namespace ingot {

void for_each_dim(Op& op, const std::function<void(Dim&)>& visit) {
  const auto visit_all = [&](std::vector<Dim>& dims) {
    for (Dim& dim : dims) visit(dim);
  };
  std::visit(
      [&](auto& o) {
        if constexpr (requires { o.type; }) visit_all(o.type.shape);
        if constexpr (requires { o.shape; }) visit_all(o.shape);
        if constexpr (requires { o.values; }) visit_all(o.values);
        if constexpr (requires { o.starts; }) visit_all(o.starts);
        if constexpr (requires { o.before; }) visit_all(o.before);
        if constexpr (requires { o.after; }) visit_all(o.after);
        if constexpr (requires { o.length; }) visit(o.length);
        if constexpr (requires { visit(o.limit); }) visit(o.limit);
        if constexpr (requires { o.keep; }) visit(o.keep);
        if constexpr (requires { o.capacity; }) visit(o.capacity);
        if constexpr (requires { o.causal_offset; }) {
          if (o.causal_offset) visit(*o.causal_offset);
        }
        if constexpr (requires { o.window; }) {
          for (WindowAxis& axis : o.window) {
            visit(axis.pad);
            visit(axis.output);
          }
        }
        if constexpr (requires { o.results; }) {
          for (TensorType& type : o.results) visit_all(type.shape);
        }
      },
      op);
}

std::string exact_text(const Dim& dim) {
  if (dim.is_constant()) return std::to_string(dim.sample());
  std::string out;
  for (const auto& [monomial, coefficient] : Polynomial::terms_of(dim)) {
    out += std::to_string(coefficient);
    for (const int number : monomial) {
      const auto& atom = Polynomial::state_of(dim)->atoms[number];
      out += atom.symbol >= 0 ? text("s{}", atom.symbol)
                              : text("({}/{})", exact_text(atom.numerator), exact_text(atom.denominator));
    }
    out += ';';
  }
  return out;
}

bool reads_symbol(const Dim& dim, int symbol) {
  if (dim.is_constant()) return false;
  for (const auto& term : Polynomial::terms_of(dim)) {
    for (const int number : term.first) {
      const auto& atom = Polynomial::state_of(dim)->atoms[number];
      if (atom.symbol == symbol || reads_symbol(atom.numerator, symbol) ||
          reads_symbol(atom.denominator, symbol)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace ingot
