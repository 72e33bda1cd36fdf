#include "targets/gpu/tuning/directions.h"

#include <gtest/gtest.h>

#include "targets/gpu/codegen/kernel_writer.h"

namespace ingot::gpu {
namespace {

/// The directions, as "f" and "b", of a chain of copies whose kernels can or cannot run backwards.
std::string directions_of(const std::vector<bool>& can_turn) {
  Schedule schedule;
  std::vector<StepPlan> plans;
  View from = schedule.add_scratch({DType::f32, {4}}, {0});
  for (const bool turns : can_turn) {
    const View to = schedule.add_scratch({DType::f32, {4}}, {0});
    schedule.steps.push_back({.fused = copy_loop(from, to)});
    from = to;
    KernelWriter writer(schedule);
    turns ? writer.backwards() : writer.argument(Dim(0));
    plans.push_back({.launches = {{writer.finish("copy", "")}}});
  }
  alternate_directions(schedule, plans);
  std::string letters;
  for (const StepPlan& plan : plans) letters += plan.launches[0].kernel()->sizes[0]({}) == 1 ? 'b' : 'f';
  return letters;
}

TEST(Directions, EachStepStartsWhereItsOperandWasLastWritten) {
  EXPECT_EQ(directions_of({true, true, true, true}), "bfbf");
  EXPECT_EQ(directions_of({false, true, false, false, true}), "fbffb");
}

}  // namespace
}  // namespace ingot::gpu
