#pragma once

#include <nanobind/nanobind.h>

#include "ingot/interrupt.h"

/// Giving up and taking Python's lock, in ways that survive the interpreter's exit.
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

/// From now on, the process destroys no static object while a thread works without the GIL.
void wait_for_threads_at_exit();

}  // namespace ingot::python
