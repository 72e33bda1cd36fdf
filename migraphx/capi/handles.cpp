#include "capi/handles.h"

#include <algorithm>
#include <exception>
#include <string_view>

#include "ingot/log.h"

namespace ingot::mgx {
namespace {

thread_local std::string last_error;

}  // namespace

migraphx_status report_failure(const std::source_location& function) {
  migraphx_status status = migraphx_status_unknown_error;
  std::string reason = "a callback threw an exception";
  try {
    throw;
  } catch (const Refusal& refusal) {
    status = refusal.status;
    reason = refusal.what();
  } catch (const std::exception& error) {
    reason = error.what();
  } catch (...) {  // The reason above stands.
  }
  std::string_view name = function.function_name();
  name = name.substr(0, name.find('('));
  last_error = fmt::format("{}: {}", name.substr(name.rfind(' ') + 1), reason);
  write_log(LogLevel::error, last_error);
  return status;
}

std::int64_t size_from(std::size_t size) {
  return static_cast<std::int64_t>(std::min<std::size_t>(size, unbounded));
}

Extents sizes_from(const std::size_t* sizes, std::size_t count) {
  Extents result;
  for (const std::size_t size : given_array(sizes, count)) result.push_back(size_from(size));
  return result;
}

std::vector<Range> ranges_from(const_migraphx_dynamic_dimensions_t ranges) {
  std::vector<Range> result;
  for (const migraphx_dynamic_dimension& each : given(ranges).items) result.push_back(each.range);
  return result;
}

migraphx_argument argument_of(const Tensor& tensor) { return {tensor, {shape_of(tensor)}}; }

}  // namespace ingot::mgx

using namespace ingot::mgx;

const char* ingot_migraphx_last_error() { return last_error.c_str(); }

#define INGOT_DEFINE_LIFETIME(name)                                                                     \
  migraphx_status migraphx_##name##_destroy(migraphx_##name##_t handle) {                               \
    delete handle;                                                                                      \
    return migraphx_status_success;                                                                     \
  }                                                                                                     \
  migraphx_status migraphx_##name##_assign_to(migraphx_##name##_t to, const_migraphx_##name##_t from) { \
    return guarded([&] { given(to) = given(from); });                                                   \
  }
INGOT_MIGRAPHX_OWNED_HANDLES(INGOT_DEFINE_LIFETIME)
