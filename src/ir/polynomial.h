#pragma once

#include <map>
#include <unordered_set>
#include <utility>

#include "ir/dim.h"

namespace ingot {

/// The canonical form of a symbolic Dim: a sum of products of atoms, each a symbol or a quotient.
/// Private to the implementation of Dim.
struct Polynomial {
  /// Atom numbers in descending order; empty for the constant term.
  using Monomial = std::vector<int>;
  /// Orders by degree first, which makes long division terminate.
  struct ByDegree {
    bool operator()(const Monomial& a, const Monomial& b) const {
      return a.size() != b.size() ? a.size() < b.size() : a < b;
    }
  };
  using Terms = std::map<Monomial, std::int64_t, ByDegree>;
  using State = Symbols::State;

  Terms terms;
  State* state;

  static Terms terms_of(const Dim& dim);
  /// Null for a constant.
  static State* state_of(const Dim& dim) { return dim.terms_ ? dim.terms_->state : nullptr; }
  static Dim make(Terms terms, State* state);
};

struct Symbols::State {
  struct Atom {
    /// The symbol's number, or -1 for the quotient floor(numerator / denominator).
    int symbol = -1;
    Dim numerator;
    Dim denominator;
    bool is_positive = false;
    /// What a guard has shown the atom to equal.
    std::optional<Dim> replacement;
  };

  std::vector<Atom> atoms;
  /// The atom of each numerator and denominator.
  std::map<std::pair<Polynomial::Terms, Polynomial::Terms>, int> quotients;
  std::vector<std::string> names;
  std::vector<std::int64_t> samples;
  std::vector<Guard> guards;
  std::unordered_set<std::string> recorded;
  bool has_replacements = false;

  std::int64_t evaluate(const Polynomial::Terms& terms, Bindings bindings) const;
  /// `dim` with every replaced atom rewritten.
  Dim resolve(const Dim& dim);
  Dim quotient(const Dim& numerator, const Dim& denominator);
  bool knows(const Guard& guard) const;
  void record(const Guard& guard);
};

}  // namespace ingot
