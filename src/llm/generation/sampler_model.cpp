// Sampling by an exponential race, which is the Gumbel-max trick: the winner has the largest weight over its
// noise. One race picks a chunk of the vocabulary by its total weight and a second a token in it, so a draw
// takes about a thousand random numbers, each a hash of the row's keys. Unlike a search of the cumulative
// distribution, a race survives a small change of the logits, such as another batch size's rounding.
//
// Top-k and min-p are floors under the logits. So is top-p, where it ends among the ranked logits. Otherwise
// it is applied by rejection: of several draws, the first that lies in the nucleus is taken.
#include "llm/generation/sampler_model.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <string>
#include <utility>

#include "base/check.h"
#include "ingot/model_builder.h"

namespace ingot::llm {
namespace {

using Value = std::string;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr std::int64_t chunk_width = 128;

class SamplerBuilder {
 public:
  SamplerBuilder(std::int64_t vocabulary, const SamplerKind& kind) : vocabulary_(vocabulary), kind_(kind) {}

  Model build() {
    const Value logits = b_.input("logits", DType::f32, {"rows", vocabulary_});
    Value adjusted = kind_.penalises ? penalised(logits) : logits;
    if (kind_.masks) adjusted = masked(adjusted);
    const Value token = kind_.has_random ? sampled(adjusted) : likeliest(adjusted);
    const Chunks plain = chunks_of(logits, "");
    const Value total = op("Add", {op("Log", {reduce("ReduceSum", plain.weights)}), plain.largest});
    const Value logprob = op("Sub", {pick(logits, token), total});
    b_.output("tokens", reshape(cast(token, DType::i32), {-1}));
    b_.output("logprobs", reshape(logprob, {-1}));
    return b_.build();
  }

 private:
  Value op(std::string_view type, ModelBuilder::Names inputs) { return b_.node(type, std::move(inputs)); }
  Value real(double number) { return b_.scalar(number, DType::f32); }
  Value word(std::uint32_t number) { return b_.scalar(number, DType::u32); }
  Value index(std::int64_t number) { return b_.scalar(static_cast<double>(number), DType::i64); }
  Value cast(const Value& x, DType type) { return b_.node("Cast", {x}, {{"to", type}}); }
  Value reshape(const Value& x, const Extents& shape) { return op("Reshape", {x, b_.integers(shape)}); }
  Value range(std::int64_t count) { return op("Range", {index(0), index(count), index(1)}); }
  Value reduce(std::string_view type, const Value& x) { return op(type, {x, b_.integers({-1})}); }
  Value argmax(const Value& x) { return b_.node("ArgMax", {x}, {{"axis", -1}}); }
  Value pick(const Value& x, const Value& at) { return b_.node("GatherElements", {x, at}, {{"axis", 1}}); }
  Value columns(const Value& x, std::int64_t begin, std::int64_t end) {
    return op("Slice", {x, b_.integers({begin}), b_.integers({end}), b_.integers({1})});
  }
  Value shift_right(const Value& x, const Value& bits) {
    return b_.node("BitShift", {x, bits}, {{"direction", std::string("RIGHT")}});
  }
  Value setting(std::string name, DType type = DType::f32) {
    return b_.input(std::move(name), type, {"rows", 1});
  }
  Value unless(const Value& holds, const Value& x) { return op("Where", {holds, x, real(-infinity)}); }

  /// [rows, chunks, chunk_width], completed with minus infinity.
  Value in_chunks(const Value& x) {
    const Value padded =
        op("Pad", {x, b_.integers({0, 0, 0, chunks_ * chunk_width - vocabulary_}), real(-infinity)});
    return reshape(padded, {0, -1, chunk_width});
  }
  Value reduce_chunks(std::string_view type, const Value& chunks) {
    return reshape(reduce(type, chunks), {0, -1});
  }

  struct Chunks {
    /// [rows, 1].
    Value largest;
    /// [rows, chunks]: the sums of exp((x - largest) * factor).
    Value weights;
  };

  /// Each chunk is first weighed against its own maximum, so that one pass over x serves every `factor`,
  /// which is [rows, 1] or empty.
  Chunks chunks_of(const Value& x, const Value& factor) {
    const auto weight = [&](const Value& value, const Value& pivot, const Extents& shape) {
      const Value difference = op("Sub", {value, pivot});
      return op("Exp", {factor.empty() ? difference : op("Mul", {difference, reshape(factor, shape)})});
    };
    const Value chunks = in_chunks(x);
    const Value own = op("Max", {reduce("ReduceMax", chunks), real(std::numeric_limits<float>::lowest())});
    const Value sums = reduce_chunks("ReduceSum", weight(chunks, own, {0, 1, 1}));
    const Value maxima = reshape(own, {0, -1});
    const Value largest = reduce("ReduceMax", maxima);
    return {largest, op("Mul", {sums, weight(maxima, largest, {0, 1})})};
  }

  /// A place in a chunk as a token. Weights that are NaN may pick the padding.
  Value token_at(const Value& chunk, const Value& place) {
    return reshape(
        op("Min", {op("Add", {op("Mul", {chunk, index(chunk_width)}), place}), index(vocabulary_ - 1)}),
        {0, -1});
  }

  Value likeliest(const Value& x) {
    const Value chunk = argmax(reduce_chunks("ReduceMax", in_chunks(x)));
    return token_at(chunk, argmax(pick_chunks(x, reshape(chunk, {0, 1, 1}), -infinity)));
  }

  /// [rows, n * chunk_width], for the numbers of chunks [rows, n, 1].
  Value pick_chunks(const Value& x, const Value& chunks, double fill) {
    const Value tokens =
        reshape(op("Add", {op("Mul", {chunks, index(chunk_width)}), range(chunk_width)}), {0, -1});
    const Value inside = op("Min", {tokens, index(vocabulary_ - 1)});
    return op("Where", {op("Equal", {tokens, inside}), pick(x, inside), real(fill)});
  }

  /// The `count` largest of each row, in order. They lie in the `count` chunks with the largest maxima, so
  /// only those are ranked.
  Value largest(Value x, std::int64_t count) {
    const Value k = b_.integers({count});
    if (2 * count <= chunks_) {
      const Value best = b_.node<2>("TopK", {reduce_chunks("ReduceMax", in_chunks(x)), k})[1];
      x = pick_chunks(x, reshape(best, {0, 0, 1}), -infinity);
    }
    return b_.node<2>("TopK", {x, k})[0];
  }

  Value penalised(const Value& logits) {
    const Value zeros = op("ConstantOfShape", {op("Shape", {reshape(logits, {-1})})});
    const Value known =
        b_.node("ScatterElements",
                {zeros, b_.input("seen", DType::i32, {"seen"}), b_.input("counts", DType::f32, {"seen"})},
                {{"reduction", std::string("add")}});
    const Value fed_by = cast(setting("fed_by", DType::i32), DType::i64);
    const Value fed =
        cast(op("Gather", {b_.input("previous", DType::i32, {"previous"}), fed_by}), DType::i64);
    const Value latest = op("Where", {op("Less", {fed_by, index(0)}), fed_by, fed});
    const Value counts = op("Add", {reshape(known, {-1, vocabulary_}),
                                    cast(op("Equal", {range(vocabulary_), latest}), DType::f32)});

    const Value factor = op("Where", {op("Greater", {counts, real(0)}), setting("repetition"), real(1)});
    const Value scaled = op(
        "Where", {op("Less", {logits, real(0)}), op("Mul", {logits, factor}), op("Div", {logits, factor})});
    const Value times = op("Floor", {counts});
    const Value once = op("Mul", {op("Min", {times, real(1)}), setting("presence")});
    return op("Sub", {scaled, op("Add", {once, op("Mul", {times, setting("frequency")})})});
  }

  Value masked(const Value& logits) {
    const Value words = b_.input("mask", DType::u32, {"rows", divide_up(vocabulary_, 32)});
    const Value bits = shift_right(reshape(words, {0, 0, 1}), cast(range(32), DType::u32));
    const Value allowed = cast(op("BitwiseAnd", {bits, word(1)}), DType::boolean);
    return unless(columns(reshape(allowed, {0, -1}), 0, vocabulary_), logits);
  }

  /// [rows, draws, count]: -log(1 - u), for uniform u. The small values decide a race, and a float holds a
  /// small u to all 32 bits of the hash. An element's value depends only on its keys, its draw and `first`
  /// plus its place.
  Value exponential_noise(const Value& keys, std::int64_t first, std::int64_t count) {
    const auto key = [&](int which) { return reshape(columns(keys, which, which + 1), {0, 1, 1}); };
    const auto mix = [&](const Value& x, std::uint32_t factor, std::uint32_t shift) {
      const Value product = op("Mul", {x, word(factor)});
      return op("BitwiseXor", {product, shift_right(product, word(shift))});
    };
    const Value starts = op("Mul", {reshape(range(draws_), {-1, 1}), index(chunks_ + chunk_width)});
    const Value places = cast(op("Add", {op("Add", {starts, index(first)}), range(count)}), DType::u32);
    Value hash = mix(op("BitwiseXor", {places, key(0)}), 0x9e3779b1, 16);
    hash = mix(mix(op("Add", {hash, key(1)}), 0x7feb352d, 15), 0x846ca68b, 16);
    // The scale keeps u under 1.
    const Value u = op("Mul", {op("Add", {cast(hash, DType::f32), real(0.5)}), real(0x1p-32 - 0x1p-55)});
    const Value series = op("Mul", {u, op("Add", {op("Mul", {u, real(0.5)}), real(1)})});
    const Value direct = op("Neg", {op("Log", {op("Sub", {real(1), u})})});
    return op("Where", {op("Less", {u, real(0x1p-8)}), series, direct});
  }

  /// [rows, draws]: independent tokens, in proportion to the weights that `weigh` gives their logits.
  /// `totals` has those of each chunk.
  Value draw(const Value& logits, const Value& totals, const std::function<Value(const Value&)>& weigh) {
    const Value keys = b_.input("keys", DType::u32, {"rows", 2});
    const Value chunk = argmax(op("Div", {reshape(totals, {0, 1, -1}), exponential_noise(keys, 0, chunks_)}));
    const Value within = reshape(weigh(pick_chunks(logits, chunk, -infinity)), {0, -1, chunk_width});
    return token_at(chunk, argmax(op("Div", {within, exponential_noise(keys, chunks_, chunk_width)})));
  }

  /// The floor that top-k and a ranked top-p put under `z`, whose largest is 0.
  Value ranked_floor(const Value& z) {
    const Value ranked = largest(z, kind_.head);
    const Value last = op("Sub", {cast(setting("top_k", DType::i32), DType::i64), index(1)});
    const Value kth = unless(op("GreaterOrEqual", {last, index(0)}), pick(ranked, last));
    // Those that tie with the k-th count too.
    const Value total = reduce("ReduceSum", weights_from(kth, z));
    const Value nucleus = op("Mul", {total, setting("ranked_top_p")});
    const Value weights = op("Exp", {ranked});
    const Value above = b_.node("CumSum", {weights, index(1)}, {{"exclusive", 1}});
    const Value least = reduce("ReduceMin", op("Where", {op("Less", {above, nucleus}), ranked, real(0)}));
    return op("Max", {kth, unless(op("GreaterOrEqual", {reduce("ReduceSum", weights), nucleus}), least)});
  }

  Value weights_from(const Value& floor, const Value& z) {
    return op("Where", {op("GreaterOrEqual", {z, floor}), op("Exp", {z}), real(0)});
  }

  /// A token is in the nucleus if the likelier ones weigh less than it may. Should no draw be, the likeliest
  /// draw is taken.
  Value first_in_nucleus(const Value& tokens, const Value& weights, const Value& nucleus) {
    const Value own = pick(weights, tokens);
    // All the draws meet a chunk at once, so it comes from memory once.
    const Value all = reshape(weights, {0, chunks_, 1, chunk_width});
    const Value likelier = op("Where", {op("Greater", {all, reshape(own, {0, 1, -1, 1})}), all, real(0)});
    const Value above = reshape(
        op("ReduceSum", {reshape(reduce("ReduceSum", likelier), {0, 0, -1}), b_.integers({1})}), {0, -1});
    // The earlier the higher, and above any that is outside.
    const Value priority = cast(op("Sub", {index(draws_), range(draws_)}), DType::f32);
    return pick(tokens, argmax(op("Where", {op("Less", {above, nucleus}), priority, op("Neg", {above})})));
  }

  Value sampled(const Value& logits) {
    const Value inverse_temperature = setting("inverse_temperature");
    const Chunks chunks = chunks_of(logits, inverse_temperature);
    const auto scaled = [&](const Value& x) {
      return op("Mul", {op("Sub", {x, chunks.largest}), inverse_temperature});
    };
    Value floor = kind_.has_min_p ? setting("log_min_p") : "";
    if (kind_.head > 0)
      floor = op("Max", {floor.empty() ? real(-infinity) : floor, ranked_floor(scaled(logits))});
    const auto weigh = [&](const Value& x) {
      return floor.empty() ? op("Exp", {scaled(x)}) : weights_from(floor, scaled(x));
    };
    const Value totals =
        floor.empty()
            ? chunks.weights
            : reduce_chunks("ReduceSum", weights_from(reshape(floor, {0, 1, 1}), in_chunks(scaled(logits))));
    Value token = draw(logits, totals, weigh);
    if (kind_.draws > 0) {
      const Value nucleus = op("Mul", {reduce("ReduceSum", chunks.weights), setting("drawn_top_p")});
      token = first_in_nucleus(token, op("Exp", {scaled(reshape(in_chunks(logits), {0, -1}))}), nucleus);
    }
    return kind_.has_greedy
               ? op("Where", {cast(setting("is_greedy"), DType::boolean), likeliest(logits), token})
               : token;
  }

  const std::int64_t vocabulary_;
  const SamplerKind kind_;
  const std::int64_t chunks_ = divide_up(vocabulary_, chunk_width);
  const std::int64_t draws_ = std::max<std::int64_t>(kind_.draws, 1);
  ModelBuilder b_;
};

}  // namespace

Model sampler_model(std::int64_t vocabulary, const SamplerKind& kind) {
  return SamplerBuilder(vocabulary, kind).build();
}

}  // namespace ingot::llm
