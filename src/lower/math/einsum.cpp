// Einsum as pairwise contractions, from left to right with no search for a cheaper order. Diagonals are
// strided slices, and a label that nothing later needs is summed at once. Each pair is then transposed and
// reshaped to a batched GEMM, [batch, M, K] by [batch, K, N].
#include <algorithm>

#include "lower/idioms.h"

namespace ingot::lowering {
namespace {

/// A letter's character code, or a negative number for an axis under "...", counted from its end.
using Labels = std::vector<int>;

struct Term {
  Value value;
  Labels labels;
};

bool contains(const Labels& labels, int label) { return std::ranges::count(labels, label) > 0; }
int axis_of(const Labels& labels, int label) {
  return static_cast<int>(std::ranges::find(labels, label) - labels.begin());
}

Labels operator+(Labels front, const Labels& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

/// The labels of `from` that are, or are not, among `others`.
Labels filtered(Labels from, const Labels& others, bool are_among) {
  std::erase_if(from, [&](int label) { return contains(others, label) != are_among; });
  return from;
}

Labels parse_labels(std::string_view term, int unnamed_axes) {
  Labels labels;
  const std::size_t ellipsis = term.find("...");
  for (std::size_t i = 0; i < term.size(); ++i) {
    if (i == ellipsis) {
      for (int label = -unnamed_axes; label < 0; ++label) labels.push_back(label);
      i += 2;
    } else {
      const char letter = term[i];
      INGOT_REQUIRE((letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z'),
                    "the term '{}' may hold only letters and one '...'", term);
      labels.push_back(letter);
    }
  }
  return labels;
}

std::vector<Term> parse_terms(std::string_view left, const std::vector<Value>& operands) {
  INGOT_REQUIRE(std::ranges::count(left, ',') + 1 == std::ssize(operands),
                "'{}' does not have a term for each of {} inputs", left, operands.size());
  std::vector<Term> terms;
  for (const Value& operand : operands) {
    const std::string_view term = left.substr(0, left.find(','));
    left.remove_prefix(std::min(left.size(), term.size() + 1));
    terms.push_back({operand, parse_labels(term, operand.rank() + 3 - static_cast<int>(term.size()))});
    INGOT_REQUIRE(std::ssize(terms.back().labels) == operand.rank(), "the term '{}' does not suit {}", term,
                  operand.type());
  }
  return terms;
}

Term without(Builder& b, Value x, const Labels& labels, const Labels& dropped) {
  std::vector<int> axes;
  for (const int label : dropped) axes.push_back(axis_of(labels, label));
  return {drop_axes(b, b.reduce(Combine::sum, x, axes), axes), filtered(labels, dropped, false)};
}

/// Sums over the labels that are not needed.
Term keeping(Builder& b, const Term& term, const Labels& needed) {
  return without(b, term.value, term.labels, filtered(term.labels, needed, false));
}

/// Takes the diagonal wherever a label repeats, which is a stride through the two axes merged.
Term with_distinct_labels(Builder& b, Term term) {
  for (int second = term.value.rank() - 1; second > 0; --second) {
    const int first = axis_of(term.labels, term.labels[second]);
    if (first == second) continue;
    const std::int64_t size = term.value.dim(first).fix();
    INGOT_REQUIRE(decide_equal(term.value.dim(second), size), "{} has no diagonal on axes {} and {}",
                  term.value.type(), first, second);
    term.value = b.slice(merge_axes(b, b.move_axis(term.value, second, first + 1), first, first + 2), first,
                         0, size, size + 1);
    term.labels.erase(term.labels.begin() + second);
  }
  return term;
}

Value arranged(Builder& b, const Term& term, const Labels& order) {
  std::vector<int> permutation;
  for (const int label : order) permutation.push_back(axis_of(term.labels, label));
  return b.transpose(term.value, std::move(permutation));
}

class Contraction {
 public:
  Contraction(Builder& b, std::vector<Term> terms) : b_(b), terms_(std::move(terms)) {
    for (Term& term : terms_) {
      term = with_distinct_labels(b, term);
      for (int axis = 0; axis < term.value.rank(); ++axis) {
        Dim& size = sizes_.try_emplace(term.labels[axis], 1).first->second;
        size = broadcast_shapes({size}, {term.value.dim(axis)})[0];
      }
    }
    // An axis that would be broadcast is as good as absent.
    for (Term& term : terms_) {
      Labels full;
      for (const int label : term.labels) {
        if (term.value.dim(axis_of(term.labels, label)) == sizes_[label]) full.push_back(label);
      }
      term = keeping(b, term, full);
    }
  }

  Value result(const Labels& output) {
    Term product = terms_[0];
    for (std::size_t next = 1; next < terms_.size(); ++next) {
      Labels needed = output;
      for (std::size_t later = next + 1; later < terms_.size(); ++later)
        needed = needed + terms_[later].labels;
      const Term left = keeping(b_, product, needed + terms_[next].labels);
      product = multiplied(left, keeping(b_, terms_[next], needed + left.labels), needed);
    }
    return arranged(b_, keeping(b_, product, output), output);
  }

 private:
  Shape sizes_of(const Labels& labels) const {
    Shape shape;
    for (const int label : labels) shape.push_back(sizes_.at(label));
    return shape;
  }

  Term multiplied(const Term& left, const Term& right, const Labels& needed) const {
    const Labels shared = filtered(left.labels, right.labels, true);
    const Labels batch = filtered(shared, needed, true);
    const Labels summed = filtered(shared, needed, false);
    const Labels rows = filtered(left.labels, shared, false);
    const Labels columns = filtered(right.labels, shared, false);
    const auto matrices = [&](const Term& term, const Labels& down, const Labels& across) {
      return b_.reshape(arranged(b_, term, batch + down + across),
                        joined(sizes_of(batch), {product(sizes_of(down)), product(sizes_of(across))}));
    };
    const Value first = matrices(left, rows, summed);
    const Value second = matrices(right, summed, columns);
    const Labels labels = batch + rows + columns;
    return {b_.reshape(summed.empty() ? b_.mul(first, second) : b_.matmul(first, second), sizes_of(labels)),
            labels};
  }

  Builder& b_;
  std::vector<Term> terms_;
  std::map<int, Dim> sizes_;
};

Value einsum(Context& c) {
  std::string equation = c.string("equation");
  std::erase(equation, ' ');
  const std::size_t arrow = equation.find("->");
  std::vector<Term> terms = parse_terms(std::string_view(equation).substr(0, arrow), c.inputs());

  Labels all;
  for (const Term& term : terms) all = all + term.labels;
  std::ranges::sort(all);
  Labels output;
  if (arrow != std::string::npos) {
    output = parse_labels(std::string_view(equation).substr(arrow + 2), all.empty() ? 0 : -all.front());
  } else {
    for (const int label : all) {
      if (label < 0 ? !contains(output, label) : std::ranges::count(all, label) == 1) output.push_back(label);
    }
  }
  for (const int label : output) {
    INGOT_REQUIRE(contains(all, label) && std::ranges::count(output, label) == 1,
                  "each letter in the output of '{}' must come once, and be in an input", equation);
  }
  return Contraction(c.b, std::move(terms)).result(output);
}

}  // namespace

void add_einsum(OperatorTable& table) { table.add("Einsum", einsum); }

}  // namespace ingot::lowering
