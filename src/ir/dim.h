#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace ingot {

class Symbols;
struct Polynomial;

/// The value of each symbol for one request, by symbol number.
using Bindings = std::span<const std::int64_t>;

/// An integer expression over symbols; a static size is its constant case. Arithmetic is checked for
/// overflow. A symbolic Dim is usable while its Symbols lives.
class Dim {
 public:
  Dim(std::int64_t value = 0) : sample_(value) {}

  bool is_constant() const { return terms_ == nullptr; }
  /// The value at the symbols' samples. Records no guard, so only speed may depend on it.
  std::int64_t sample() const { return sample_; }
  /// The value at the samples, guarded: a plan then serves only requests that give the same.
  std::int64_t fix() const;
  std::int64_t evaluate(Bindings bindings) const { return terms_ ? evaluate_terms(bindings) : sample_; }
  /// A number that divides every value this can take; 0 if it is always 0.
  std::int64_t known_divisor() const;
  /// The highest symbol number that this reads, or -1.
  int last_symbol() const;

  /// True when the two are equal for every request that passes the guards so far. Records no guard.
  friend bool operator==(const Dim& a, const Dim& b) {
    return a.sample_ == b.sample_ && (a.terms_ == b.terms_ || equal_terms(a, b));
  }

  friend Dim operator+(const Dim& a, const Dim& b);
  friend Dim operator*(const Dim& a, const Dim& b);
  friend Dim operator-(const Dim& a, const Dim& b) { return a + b * -1; }
  Dim operator-() const { return *this * -1; }
  Dim& operator+=(const Dim& other) { return *this = *this + other; }
  Dim& operator*=(const Dim& other) { return *this = *this * other; }

 private:
  friend struct Polynomial;
  std::int64_t evaluate_terms(Bindings bindings) const;
  static bool equal_terms(const Dim& a, const Dim& b);

  std::int64_t sample_;
  std::shared_ptr<const Polynomial> terms_;
};

/// Division rounding down, its remainder, and division rounding up. A zero divisor is a ModelError.
Dim floor_div(const Dim& a, const Dim& b);
Dim floor_mod(const Dim& a, const Dim& b);
Dim ceil_div(const Dim& a, const Dim& b);
/// a / b, if b divides a whatever the symbols' values. Records no guard.
std::optional<Dim> exact_div(const Dim& a, const Dim& b);

// These answer by the samples, and record a guard for the answer. Equal symbols are merged.
bool decide_equal(const Dim& a, const Dim& b);
bool decide_less(const Dim& a, const Dim& b);
/// On a tie, these two prefer the symbolic side.
Dim decide_min(const Dim& a, const Dim& b);
Dim decide_max(const Dim& a, const Dim& b);

std::string to_string(const Dim& dim);

using Shape = std::vector<Dim>;

Dim product(std::span<const Dim> dims);
bool is_static(std::span<const Dim> dims);
Shape to_shape(std::span<const std::int64_t> extents);
std::vector<std::int64_t> evaluate(std::span<const Dim> dims, Bindings bindings);
std::vector<std::int64_t> samples(std::span<const Dim> dims);

/// A fact about the symbols that a plan relies on.
struct Guard {
  enum class Relation : std::uint8_t { zero, not_zero, positive };
  Dim dim;
  Relation relation;

  bool holds(Bindings bindings) const;
};

std::string to_string(const Guard& guard);

/// The symbols of one lowering, and the guards recorded on them. One thread at a time may do arithmetic on
/// its Dims or compare them; any number may evaluate them.
class Symbols {
 public:
  Symbols();
  ~Symbols();

  /// A new symbol, numbered `count()`, for any integer.
  Dim add_value(std::string name, std::int64_t sample);
  /// A new symbol, numbered `count()`, for the length of an axis. It is guarded to be positive or, if the
  /// sample is 0, to be 0, and then the result is the constant.
  Dim add_size(std::string name, std::int64_t sample);

  int count() const;
  const std::string& name(int symbol) const;
  Bindings samples() const;
  /// In the order recorded. A guard may be evaluated once the symbols up to its `dim.last_symbol()` are
  /// bound.
  const std::vector<Guard>& guards() const;

 private:
  friend struct Polynomial;
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ingot
