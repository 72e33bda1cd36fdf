#include <gtest/gtest.h>

#include <cstdint>

#include "opt/fixture.h"

namespace ingot::testing {
namespace {

/// For images of 4 by 6 rows of 16 channels, in windows of 2 by 3.
class RowMoves : public ::testing::Test, public Sample {
 protected:
  Value rolled(Value x, std::int64_t shift) {
    for (const int axis : {1, 2})
      x = b.concat({b.slice(x, axis, shift, x.dim(axis) - shift), b.slice(x, axis, 0, shift)}, axis);
    return x;
  }
  Value in_windows(Value x) {
    return b.reshape(b.transpose(b.reshape(x, {x.dim(0), 2, 2, 2, 3, 16}), {0, 1, 3, 2, 4, 5}),
                     {x.dim(0) * 4, 6, 16});
  }
  Value in_images(Value x, const Dim& batch) {
    return b.reshape(b.transpose(b.reshape(x, {batch, 2, 2, 2, 3, 16}), {0, 1, 3, 2, 4, 5}),
                     {batch, 4, 6, 16});
  }
  Value normed(Value x) {
    return b.add(b.mul(b.emit(op::Normalize{{3}, true, 1e-5}, {x}), weights({16})), weights({16}));
  }
  Value block(Value x) {
    const Value mixed = b.matmul(in_windows(rolled(normed(x), 1)), weights({16, 16}));
    return b.add(x, rolled(in_images(mixed, x.dim(0)), 3));
  }
};

TEST_F(RowMoves, AShiftedWindowIsOneGatherEachWay) {
  optimised({block(input({2, 4, 6, 16}))});
  EXPECT_EQ(count("gather"), 2);
  EXPECT_EQ(count("concat") + count("transpose"), 0);
  EXPECT_TRUE(find("normalize").input(0).as<op::Gather>());
}

TEST_F(RowMoves, ASymbolicBatchMovesOnlyTheRowsNumbers) {
  optimised({block(input({size(2), 4, 6, 16}))});
  EXPECT_EQ(count("gather"), 2);
  EXPECT_EQ(find("concat").dtype(), DType::i64);
}

TEST_F(RowMoves, ANormThatOthersReadStaysAndOneCopyIsLeftAlone) {
  const Value shared = normed(input({2, 4, 6, 16}));
  const auto layer = [&](Value x) { return b.matmul(in_windows(x), weights({16, 16})); };
  optimised({shared, layer(rolled(shared, 1)), layer(input({2, 4, 6, 16}))});
  EXPECT_EQ(count("gather"), 1);
  EXPECT_EQ(count("normalize"), 1);
}

}  // namespace
}  // namespace ingot::testing
