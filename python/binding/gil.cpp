#include "gil.h"

#include <pthread.h>
#include <unistd.h>
#include <unwind.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>
#include <type_traits>
#include <utility>

namespace ingot::python {
namespace {

namespace nb = nanobind;

/// The threads that are in Ingot without the GIL. A thread is added while it holds the GIL, so the number
/// only falls once the interpreter is ending.
std::atomic<int> working_threads = 0;
thread_local bool is_working = false;
thread_local bool ends_interpreter = false;

/// Returns the earlier state.
bool set_working(bool working) {
  if (working != is_working) working_threads += working ? 1 : -1;
  return std::exchange(is_working, working);
}

bool has_outlived_interpreter() { return Py_IsInitialized() == 0 && !ends_interpreter; }

[[noreturn]] void sleep_for_ever() {
  while (true) pause();
}

void check_interrupt() {
  // Not an ingot::Error, which the tuner would take for one candidate's failure.
  if (has_outlived_interpreter()) throw std::runtime_error("the interpreter has ended");
  if (gettid() != getpid()) return;  // Only the main thread handles signals.
  const Locked locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

const std::function<void()>& interrupt_check() {
  static const auto* check = new std::function<void()>(check_interrupt);
  return *check;
}

/// Each thread stops at its next poll. If one stays in a long kernel or in a vendor's compiler, the process
/// ends without the destructors that would pull the libraries from under it.
void wait_for_threads(int status, void* /*unused*/) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  while (working_threads > 0) {
    if (std::chrono::steady_clock::now() > deadline) {
      std::fflush(nullptr);
      _exit(status);
    }
    std::this_thread::sleep_for(1ms);
  }
}

}  // namespace

Unlocked::Unlocked() : interrupts_(interrupt_check()) {
  set_working(true);
  state_ = PyEval_SaveThread();
}

Unlocked::~Unlocked() {
  set_working(false);
  PyEval_RestoreThread(state_);
}

Locked::Locked() : was_working_(set_working(false)) {
  if (has_outlived_interpreter()) sleep_for_ever();
  state_ = PyGILState_Ensure();
}

Locked::~Locked() {
  set_working(was_working_);
  PyGILState_Release(state_);
}

void wait_for_threads_at_exit() {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function([] { ends_interpreter = true; }));
  // Handlers run last to first, so one that is added this late precedes every destructor.
  Py_AtExit([] { on_exit(wait_for_threads, nullptr); });
  pthread_atfork(nullptr, nullptr, [] { working_threads = is_working ? 1 : 0; });
}

}  // namespace ingot::python

// Before 3.14, Python ends a daemon thread that asks for the GIL during exit by unwinding its stack. Almost
// any call into Python can ask, and our destructors would then release objects without the GIL. So the
// linker's
// --wrap puts this in front of the C++ personality routine, which the unwinder consults for each of the
// module's frames: the thread sleeps at the first of them, as it does from 3.14 on.
extern "C" {
std::remove_pointer_t<_Unwind_Personality_Fn> __real___gxx_personality_v0;

_Unwind_Reason_Code __wrap___gxx_personality_v0(int version, _Unwind_Action actions,
                                                _Unwind_Exception_Class kind, _Unwind_Exception* exception,
                                                _Unwind_Context* context) {
  if ((actions & _UA_FORCE_UNWIND) != 0) ingot::python::sleep_for_ever();
  return __real___gxx_personality_v0(version, actions, kind, exception, context);
}
}
