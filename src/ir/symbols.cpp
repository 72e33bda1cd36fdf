// Guards. A question about sizes is answered from the samples, and the answer is recorded as a condition for
// reusing the plan. A guard of equality also eliminates its latest atom where it can, so that sizes which a
// model ties together are seen to be equal from then on.
#include <algorithm>

#include "base/check.h"
#include "ir/dim.h"
#include "ir/polynomial.h"

namespace ingot {
namespace {

using State = Polynomial::State;
using Relation = Guard::Relation;

/// Identifies a guard. Symbols' names need not differ, so this uses atom numbers.
std::string key_of(const Guard& guard) {
  const Polynomial::Terms terms = Polynomial::terms_of(guard.dim);
  const bool negate = guard.relation != Relation::positive && terms.rbegin()->second < 0;
  std::string key = std::to_string(static_cast<int>(guard.relation));
  for (const auto& [monomial, coefficient] : terms)
    key += text(" {}{}", negate ? -coefficient : coefficient, monomial);
  return key;
}

/// True if `dim` is positive because it grows with sizes, and is positive when they are all 1.
bool is_always_positive(const State& state, const Dim& dim) {
  __int128 least = 0;
  for (const auto& [monomial, coefficient] : Polynomial::terms_of(dim)) {
    const bool grows = std::ranges::all_of(monomial, [&](int atom) { return state.atoms[atom].is_positive; });
    if (!monomial.empty() && (coefficient < 0 || !grows)) return false;
    least += coefficient;
  }
  return least > 0;
}

/// Given that `difference` is zero, expresses its latest atom by the earlier ones, where that is exact.
void learn_replacement(State& state, const Dim& difference) {
  Polynomial::Terms terms = Polynomial::terms_of(difference);
  int latest = -1;
  for (const auto& term : terms) latest = term.first.empty() ? latest : std::max(latest, term.first.front());
  const auto alone = terms.find({latest});
  if (alone == terms.end()) return;
  const std::int64_t coefficient = alone->second;
  terms.erase(alone);
  const auto mentions_latest = [&](const auto& term) {
    return !term.first.empty() && term.first.front() == latest;
  };
  if (std::ranges::any_of(terms, mentions_latest)) return;
  const Dim rest = Polynomial::make(std::move(terms), &state);
  // A stage that reads the atom may run before a later symbol is bound.
  if (rest.last_symbol() > Polynomial::make({{{latest}, 1}}, &state).last_symbol()) return;
  state.atoms[latest].replacement = exact_div(rest, -coefficient);
  state.has_replacements = true;
}

void require(const Dim& dim, Relation relation) {
  State* state = Polynomial::state_of(dim);
  if (state == nullptr) return;
  const Guard guard{state->resolve(dim), relation};
  if (guard.dim.is_constant() || state->knows(guard)) return;
  state->record(guard);
  if (relation == Relation::zero) learn_replacement(*state, guard.dim);
}

}  // namespace

Dim Symbols::State::resolve(const Dim& dim) {
  if (!has_replacements || dim.is_constant()) return dim;
  Dim sum = 0;
  for (const auto& [monomial, coefficient] : Polynomial::terms_of(dim)) {
    Dim term = coefficient;
    for (const int number : monomial) {
      const Atom atom = atoms[number];
      if (atom.replacement) {
        term *= resolve(*atom.replacement);
      } else if (atom.symbol < 0) {
        term *= floor_div(atom.numerator, atom.denominator);
      } else {
        term *= Polynomial::make({{{number}, 1}}, this);
      }
    }
    sum += term;
  }
  return sum;
}

Dim Symbols::State::quotient(const Dim& numerator, const Dim& denominator) {
  const auto [entry, is_new] = quotients.try_emplace(
      {Polynomial::terms_of(numerator), Polynomial::terms_of(denominator)}, static_cast<int>(atoms.size()));
  const int number = entry->second;
  if (is_new) atoms.push_back({.numerator = numerator, .denominator = denominator});
  const std::optional<Dim> replacement = atoms[number].replacement;
  return replacement ? resolve(*replacement) : Polynomial::make({{{number}, 1}}, this);
}

bool Symbols::State::knows(const Guard& guard) const {
  if (guard.relation != Relation::zero && is_always_positive(*this, guard.dim)) return true;
  return recorded.contains(key_of(guard));
}

void Symbols::State::record(const Guard& guard) {
  recorded.insert(key_of(guard));
  guards.push_back(guard);
}

bool decide_equal(const Dim& a, const Dim& b) {
  const bool equal = a.sample() == b.sample();
  if (!a.is_constant() || !b.is_constant()) require(a - b, equal ? Relation::zero : Relation::not_zero);
  return equal;
}

bool decide_less(const Dim& a, const Dim& b) {
  const bool less = a.sample() < b.sample();
  // Exporters write "to the end" as a number near an end of int64's range. No size reaches those, and the
  // difference from one would overflow.
  constexpr std::int64_t beyond_any_size = std::int64_t{1} << 62;
  const auto is_endless = [](const Dim& dim) {
    return dim.is_constant() && (dim.sample() >= beyond_any_size || dim.sample() <= -beyond_any_size);
  };
  if (is_endless(a) || is_endless(b)) {
    const Dim& other = is_endless(a) ? b : a;
    if (other.is_constant()) return less;
    if (other.sample() >= beyond_any_size / 2 || other.sample() <= -beyond_any_size / 2) {
      other.fix();
    } else {
      require(other + beyond_any_size / 2, Relation::positive);
      require(beyond_any_size / 2 - other, Relation::positive);
    }
  } else if (!a.is_constant() || !b.is_constant()) {
    require(less ? b - a : a - b + 1, Relation::positive);
  }
  return less;
}

Dim decide_min(const Dim& a, const Dim& b) {
  if (a.is_constant() && !b.is_constant()) return decide_min(b, a);
  return decide_less(b, a) ? b : a;
}

Dim decide_max(const Dim& a, const Dim& b) {
  if (a.is_constant() && !b.is_constant()) return decide_max(b, a);
  return decide_less(a, b) ? b : a;
}

bool Guard::holds(Bindings bindings) const {
  try {
    const std::int64_t value = dim.evaluate(bindings);
    return relation == Relation::zero ? value == 0 : relation == Relation::not_zero ? value != 0 : value > 0;
  } catch (const ModelError&) {
    return false;  // The sizes overflow; lowering them afresh says where.
  }
}

std::string to_string(const Guard& guard) {
  constexpr const char* relations[] = {"==", "!=", ">"};
  return text("{} {} 0", guard.dim, relations[static_cast<int>(guard.relation)]);
}

Symbols::Symbols() : state_(std::make_unique<State>()) {}
Symbols::~Symbols() = default;

Dim Symbols::add_value(std::string name, std::int64_t sample) {
  state_->atoms.push_back({.symbol = count()});
  state_->names.push_back(std::move(name));
  state_->samples.push_back(sample);
  return Polynomial::make({{{static_cast<int>(state_->atoms.size()) - 1}, 1}}, state_.get());
}

Dim Symbols::add_size(std::string name, std::int64_t sample) {
  if (sample < 0) fail<ModelError>("the size '{}' is negative: {}", name, sample);
  Dim size = add_value(std::move(name), sample);
  if (sample == 0) return size.fix();
  state_->record({size, Relation::positive});
  state_->atoms.back().is_positive = true;
  return size;
}

int Symbols::count() const { return static_cast<int>(state_->names.size()); }
const std::string& Symbols::name(int symbol) const { return state_->names.at(symbol); }
Bindings Symbols::samples() const { return state_->samples; }
const std::vector<Guard>& Symbols::guards() const { return state_->guards; }

}  // namespace ingot
