// Symbolic sizes as polynomials in a canonical form, so that equality is a comparison of terms. A division
// that is not exact becomes a new atom, floor(a / b). Each Dim carries its value at the samples, which
// answers whatever the algebra cannot: see symbols.cpp.
#include "ir/dim.h"

#include <algorithm>
#include <numeric>

#include "base/check.h"
#include "ir/polynomial.h"

namespace ingot {
namespace {

using Monomial = Polynomial::Monomial;
using Terms = Polynomial::Terms;
using State = Polynomial::State;

State* state_of(const Dim& a, const Dim& b) {
  State* state = Polynomial::state_of(a);
  return state != nullptr ? state : Polynomial::state_of(b);
}

/// A zero divisor gives 0: it is met only while evaluating a guard for a request that fails another one.
std::int64_t divide_down(std::int64_t a, std::int64_t b) {
  if (b == 0 || b == -1) return checked_mul(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

Dim resolved(const Dim& dim) {
  State* state = Polynomial::state_of(dim);
  return state != nullptr ? state->resolve(dim) : dim;
}

std::string atom_text(const State& state, int number) {
  const State::Atom& atom = state.atoms[number];
  return atom.symbol >= 0 ? state.names[atom.symbol]
                          : text("floor(({}) / ({}))", atom.numerator, atom.denominator);
}

}  // namespace

Terms Polynomial::terms_of(const Dim& dim) {
  if (dim.terms_) return dim.terms_->terms;
  return dim.sample_ == 0 ? Terms() : Terms{{Monomial(), dim.sample_}};
}

Dim Polynomial::make(Terms terms, State* state) {
  std::erase_if(terms, [](const auto& term) { return term.second == 0; });
  if (terms.empty()) return 0;
  if (terms.rbegin()->first.empty()) return terms.begin()->second;
  Dim dim(state->evaluate(terms, state->samples));
  dim.terms_ = std::make_shared<Polynomial>(Polynomial{std::move(terms), state});
  return dim;
}

std::int64_t Symbols::State::evaluate(const Terms& terms, Bindings bindings) const {
  std::int64_t sum = 0;
  for (const auto& [monomial, coefficient] : terms) {
    std::int64_t term = coefficient;
    for (const int number : monomial) {
      const Atom& atom = atoms[number];
      INGOT_CHECK(atom.symbol < std::ssize(bindings));
      term = checked_mul(term, atom.symbol >= 0 ? bindings[atom.symbol]
                                                : divide_down(atom.numerator.evaluate(bindings),
                                                              atom.denominator.evaluate(bindings)));
    }
    sum = checked_add(sum, term);
  }
  return sum;
}

std::int64_t Dim::evaluate_terms(Bindings bindings) const {
  return terms_->state->evaluate(terms_->terms, bindings);
}

bool Dim::equal_terms(const Dim& a, const Dim& b) {
  if (a.terms_ && b.terms_ && a.terms_->terms == b.terms_->terms) return true;
  const Dim difference = resolved(a - b);
  return difference.is_constant() || state_of(a, b)->knows({difference, Guard::Relation::zero});
}

std::int64_t Dim::fix() const {
  decide_equal(*this, sample_);
  return sample_;
}

std::int64_t Dim::known_divisor() const {
  std::int64_t divisor = 0;
  for (const auto& term : Polynomial::terms_of(resolved(*this))) divisor = std::gcd(divisor, term.second);
  return divisor;
}

int Dim::last_symbol() const {
  int last = -1;
  if (!terms_) return last;
  for (const auto& term : terms_->terms) {
    for (const int number : term.first) {
      const State::Atom& atom = terms_->state->atoms[number];
      last = std::max({last, atom.symbol, atom.numerator.last_symbol(), atom.denominator.last_symbol()});
    }
  }
  return last;
}

Dim operator+(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return checked_add(a.sample(), b.sample());
  Terms sum = Polynomial::terms_of(a);
  for (const auto& [monomial, coefficient] : Polynomial::terms_of(b)) {
    sum[monomial] = checked_add(sum[monomial], coefficient);
  }
  return Polynomial::make(std::move(sum), state_of(a, b));
}

Dim operator*(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return checked_mul(a.sample(), b.sample());
  if (a.is_constant() && a.sample() == 1) return b;
  if (b.is_constant() && b.sample() == 1) return a;
  Terms result;
  const Terms right_terms = Polynomial::terms_of(b);
  for (const auto& [left, left_coefficient] : Polynomial::terms_of(a)) {
    for (const auto& [right, right_coefficient] : right_terms) {
      Monomial both;
      std::ranges::merge(left, right, std::back_inserter(both), std::greater());
      result[both] = checked_add(result[both], checked_mul(left_coefficient, right_coefficient));
    }
  }
  return Polynomial::make(std::move(result), state_of(a, b));
}

std::optional<Dim> exact_div(const Dim& a, const Dim& b) {
  if (b.sample() == 0) return std::nullopt;
  const Dim divisor = resolved(b);
  const auto [leading, leading_coefficient] = *Polynomial::terms_of(divisor).rbegin();
  Dim quotient = 0;
  for (Dim rest = resolved(a); !rest.is_constant() || rest.sample() != 0;) {
    const auto [top, coefficient] = *Polynomial::terms_of(rest).rbegin();
    const std::int64_t factor = divide_down(coefficient, leading_coefficient);
    if (factor * leading_coefficient != coefficient || !std::ranges::includes(top, leading, std::greater())) {
      return std::nullopt;
    }
    Monomial remaining;
    std::ranges::set_difference(top, leading, std::back_inserter(remaining), std::greater());
    const Dim term = Polynomial::make({{remaining, factor}}, state_of(a, b));
    quotient += term;
    rest = rest - term * divisor;
  }
  return quotient;
}

Dim floor_div(const Dim& a, const Dim& b) {
  if (decide_equal(b, 0)) fail<ModelError>("the size {} is divided by zero", a);
  const Dim numerator = resolved(a);
  const Dim denominator = resolved(b);
  State* state = state_of(numerator, denominator);
  if (state == nullptr) return divide_down(a.sample(), b.sample());
  if (const auto exact = exact_div(numerator, denominator)) return *exact;
  if (!denominator.is_constant()) return state->quotient(numerator, denominator);
  if (b.sample() < 0) return floor_div(-numerator, -denominator);

  // Whole multiples of the divisor and common factors come out, so that equal quotients look alike.
  Terms whole;
  Terms rest;
  std::int64_t common = b.sample();
  for (const auto& [monomial, coefficient] : Polynomial::terms_of(numerator)) {
    const bool divides = monomial.empty() || coefficient % b.sample() == 0;
    whole[monomial] = divides ? divide_down(coefficient, b.sample()) : 0;
    rest[monomial] = coefficient - whole[monomial] * b.sample();
    if (!monomial.empty()) common = std::gcd(common, rest[monomial]);
  }
  for (auto& term : rest) term.second /= common;
  const Dim remainder = Polynomial::make(std::move(rest), state);
  const Dim fraction = remainder.is_constant() ? Dim(0) : state->quotient(remainder, b.sample() / common);
  return Polynomial::make(std::move(whole), state) + fraction;
}

Dim floor_mod(const Dim& a, const Dim& b) { return a - floor_div(a, b) * b; }

Dim ceil_div(const Dim& a, const Dim& b) {
  return b.is_constant() && b.sample() > 0 && !a.is_constant() ? floor_div(a + b - 1, b) : -floor_div(-a, b);
}

std::string to_string(const Dim& dim) {
  if (dim.is_constant()) return std::to_string(dim.sample());
  const Terms terms = Polynomial::terms_of(dim);
  std::string result;
  for (auto term = terms.rbegin(); term != terms.rend(); ++term) {
    const auto& [monomial, coefficient] = *term;
    std::vector<std::string> factors;
    if (monomial.empty() || std::abs(coefficient) != 1)
      factors.push_back(std::to_string(std::abs(coefficient)));
    for (const int atom : monomial) factors.push_back(atom_text(*Polynomial::state_of(dim), atom));
    if (result.empty()) {
      if (coefficient < 0) result += '-';
    } else {
      result += coefficient < 0 ? " - " : " + ";
    }
    result += join(factors, "*");
  }
  return result;
}

Dim product(std::span<const Dim> dims) {
  Dim result = 1;
  for (const Dim& dim : dims) result *= dim;
  return result;
}

bool is_static(std::span<const Dim> dims) { return std::ranges::all_of(dims, &Dim::is_constant); }

Shape to_shape(std::span<const std::int64_t> extents) { return {extents.begin(), extents.end()}; }

std::vector<std::int64_t> evaluate(std::span<const Dim> dims, Bindings bindings) {
  std::vector<std::int64_t> values(dims.size());
  for (std::size_t i = 0; i < dims.size(); ++i) values[i] = dims[i].evaluate(bindings);
  return values;
}

std::vector<std::int64_t> samples(std::span<const Dim> dims) {
  std::vector<std::int64_t> values(dims.size());
  for (std::size_t i = 0; i < dims.size(); ++i) values[i] = dims[i].sample();
  return values;
}

}  // namespace ingot
