#include "ingot/serving/batcher.h"

#include <gtest/gtest.h>

#include <cstddef>
#include <future>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "runtime/counting_target.h"
#include "runtime/models.h"

namespace ingot::testing {
namespace {

/// Its first request stays in its stage until the test lets it go.
class BusyBatcher : public ::testing::Test {
 protected:
  BusyBatcher() {
    device->on_run = [this] {
      std::call_once(first_run, [this] {
        has_begun.set_value();
        may_end.get_future().wait();
      });
    };
    submit({0});
    has_begun.get_future().wait();
  }

  Batcher::Ticket submit(const Doubles& values) {
    const auto promise = std::make_shared<std::promise<Reply>>();
    const Batcher::Ticket ticket = batcher.submit(
        {{"x", row(values)}}, [promise](Reply reply) { promise->set_value(std::move(reply)); });
    replies.push_back(promise->get_future());
    return ticket;
  }

  Doubles result(std::size_t number) { return output(replies[number].get().outputs).to_doubles(); }

  std::once_flag first_run;
  std::promise<void> has_begun;
  std::promise<void> may_end;
  std::vector<std::future<Reply>> replies;
  const std::shared_ptr<CountingDevice> device = std::make_shared<CountingDevice>();
  const Batcher batcher{
      compile_counting(device, model_of({vector_input("x")}, {"y"}, {node("Neg", {"x"}, "y")})),
      {.max_batch_size = 4, .max_queue_size = 3}};
};

TEST_F(BusyBatcher, WhatArrivesMeanwhileIsTheNextBatch) {
  submit({1});
  submit({2, 3});
  submit({4, 5});
  EXPECT_THROW(submit({6}), OverloadedError);
  may_end.set_value();
  EXPECT_EQ(result(1), Doubles({-1}));
  EXPECT_EQ(result(2), Doubles({-2, -3}));
  EXPECT_EQ(result(3), Doubles({-4, -5}));
  EXPECT_EQ(device->stages_run, 3);
  EXPECT_EQ(batcher.stats().batches.at(3).count, 1);
}

TEST_F(BusyBatcher, ACancelledRequestIsAnsweredAtOnceAndNeverRun) {
  batcher.cancel(submit({1}));
  EXPECT_TRUE(replies[1].get().error);
  may_end.set_value();
  EXPECT_EQ(output(batcher.run({{"x", row({7})}})).to_doubles(), Doubles({-7}));
  EXPECT_EQ(device->stages_run, 2);
}

}  // namespace
}  // namespace ingot::testing
