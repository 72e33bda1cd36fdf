// TfIdfVectorizer without a hash table: every window of tokens is compared with every n-gram of the pool, and
// the matches are summed. That costs tokens times n-grams, and needs no kernel of its own.
#include <algorithm>

#include "lower/idioms.h"

namespace ingot::lowering {
namespace {

/// How often each of `grams` [count, length] occurs in each row of tokens, as [rows, count].
Value occurrences(Builder& b, Value tokens, Value grams, std::int64_t most_skipped) {
  const Dim& length = grams.dim(1);
  Value counts = b.full(DType::f32, {tokens.dim(0), 1, grams.dim(0), 1}, 0);
  for (std::int64_t skipped = 0; skipped <= (length == 1 ? 0 : most_skipped); ++skipped) {
    const Dim starts = tokens.dim(1) - (length - 1) * (skipped + 1);
    if (!decide_less(0, starts)) break;
    const Value places =
        b.add(positions(b, starts, 0, 3), b.mul(positions(b, length, 2, 3), b.size(skipped + 1)));
    const Value matches = b.reduce(Combine::min, b.equal(b.gather(tokens, places, 1), grams), {3});
    counts = b.add(counts, b.reduce(Combine::sum, b.cast(matches, DType::f32), {1}));
  }
  return drop_axes(b, counts, {1, 3});
}

/// Counts every n-gram of the pool, as [rows, n-grams].
Value pool_counts(Context& c, Value tokens) {
  Builder& b = c.b;
  const Extents pool = c.integers("pool_int64s");
  Extents bounds = c.integers("ngram_counts");
  bounds.push_back(std::ssize(pool));
  INGOT_REQUIRE(bounds.size() > 1 && bounds[0] == 0 && std::ranges::is_sorted(bounds),
                "ngram_counts must rise from 0 within the pool");
  std::vector<Value> parts;
  for (std::int64_t length = 1; length < std::ssize(bounds); ++length) {
    const auto items = std::span(pool).subspan(bounds[length - 1], bounds[length] - bounds[length - 1]);
    const std::int64_t count = divided(std::ssize(items), length, "the size of a part of the pool").sample();
    const bool is_counted =
        length >= c.positive("min_gram_length") && length <= c.positive("max_gram_length");
    const Value grams = b.constant(Tensor::from_integers(DType::i64, {count, length}, items));
    parts.push_back(is_counted ? occurrences(b, tokens, grams, c.integer("max_skip_count"))
                               : b.full(DType::f32, {tokens.dim(0), count}, 0));
  }
  return b.concat(std::move(parts), 1);
}

Value tf_idf_vectorizer(Context& c) {
  Builder& b = c.b;
  if (c.has("pool_strings")) fail<UnsupportedError>("Ingot has no strings");
  const Value x = c.input(0);
  Value counts = pool_counts(c, b.cast(x.rank() == 1 ? insert_axis(b, x, 0) : c.input(0, 2), DType::i64));
  const Extents columns = c.integers("ngram_indexes");
  INGOT_REQUIRE(!columns.empty() && counts.dim(1) == std::ssize(columns) && std::ranges::min(columns) >= 0,
                "ngram_indexes must give a column to each of the {} n-grams", counts.dim(1));
  const Dim width = Dim(std::ranges::max(columns)) + 1;
  const Value places = b.sizes(to_shape(columns), {std::ssize(columns)});

  const std::string mode = c.choice("mode", {"TF", "IDF", "TFIDF"});
  if (mode == "IDF") counts = b.min(counts, 1);
  if (const std::vector<double> weights = c.reals("weights"); mode != "TF" && !weights.empty()) {
    counts = b.mul(counts,
                   b.broadcast(b.constant(Tensor::from_doubles(DType::f32, {std::ssize(weights)}, weights)),
                               counts.shape()));
  }
  const Value y =
      transposed(b, b.emit(op::Scatter{Combine::sum},
                           {b.full(DType::f32, {width, counts.dim(0)}, 0), places, transposed(b, counts)}));
  return x.rank() == 1 ? flattened(b, y) : y;
}

}  // namespace

void add_n_grams(OperatorTable& table) { table.add("TfIdfVectorizer", tf_idf_vectorizer); }

}  // namespace ingot::lowering
