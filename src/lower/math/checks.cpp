// The checks that a front end's source program makes, which ONNX has no operator for.
#include "lower/operators.h"
#include "ref/fold.h"

namespace ingot::lowering {
namespace {

/// (x, condition) -> x, or an InputError with `message` if the condition is false. A condition on sizes
/// becomes a guard of the plan. The host reads any other, so the request that fails is the one that raises.
Value check(Context& c) {
  const Value condition = c.scalar_input(1);
  INGOT_REQUIRE(condition.dtype() == DType::boolean, "the condition must be a boolean, not {}",
                condition.type());
  const std::optional<std::vector<Dim>> known = ref::known_sizes(condition);
  const Dim holds = known ? known->at(0) : c.count_of(c.b.cast(condition, DType::i64), 1);
  INGOT_REQUIRE(!decide_equal(holds, 0), "{}", c.string("message", "the condition is false"));
  return c.input(0);
}

}  // namespace

void add_checks(OperatorTable& table) { table.add("ingot.Check", check); }

}  // namespace ingot::lowering
