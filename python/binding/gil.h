#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <tuple>
#include <utility>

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

/// Drops its value without the GIL: that may wait for a thread of Ingot's, which takes the GIL to log.
/// Once the interpreter is ending, a thread that has asked for the GIL never returns, so the value is leaked.
template <class T>
class Held {
 public:
  explicit Held(T value) : value_(std::make_unique<T>(std::move(value))) {}
  Held(Held&&) noexcept = default;
  ~Held() {
    if (Py_IsInitialized() == 0) std::ignore = value_.release();
    if (!value_) return;
    const Unlocked unlocked;
    value_.reset();
  }

  const T* operator->() const { return value_.get(); }

 private:
  std::unique_ptr<T> value_;
};

/// From now on, the process destroys no static object while a thread works without the GIL.
void wait_for_threads_at_exit();

}  // namespace ingot::python
