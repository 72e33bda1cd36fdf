#pragma once

#include <nanobind/nanobind.h>

#include "base/interrupt.h"

/// Giving up and taking Python's lock, in ways that survive the interpreter's exit. Before 3.14, Python ends
/// a daemon thread that asks for the lock by unwinding its stack, which aborts the process at the first
/// destructor. Here such a thread sleeps for ever instead.
namespace ingot::python {

/// Works without the GIL. Ctrl-C interrupts the main thread, and the interpreter's exit any other.
class Unlocked {
 public:
  Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  PyThreadState* state_;
  InterruptScope interrupts_;
};

/// Holds the GIL, on any thread.
class Locked {
 public:
  Locked();
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked();

 private:
  bool was_working_;
  PyGILState_STATE state_;
};

/// Python code gives up the GIL now and then, so all of it is run through these.
nanobind::object call_with(nanobind::handle function, const nanobind::tuple& arguments,
                           nanobind::handle keywords = {});
template <class... Arguments>
nanobind::object call(nanobind::handle function, Arguments&&... arguments) {
  return call_with(function, nanobind::make_tuple(std::forward<Arguments>(arguments)...));
}
/// Not valid at the iterator's end.
nanobind::object next_item(nanobind::handle iterator);

[[noreturn]] void sleep_for_ever();

/// From now on, the process destroys no static object while a thread works without the GIL.
void wait_for_threads_at_exit();

}  // namespace ingot::python
