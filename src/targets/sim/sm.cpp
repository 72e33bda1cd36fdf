// The simulator's one SM. A block's threads are fibers on one host thread, which switch only where they must
// wait for each other, so a seed fixes their order and a failure repeats.
#include "targets/sim/sm.h"

#include <sys/mman.h>

#include <algorithm>
#include <boost/context/detail/fcontext.hpp>
#include <csignal>
#include <cstring>
#include <mutex>
#include <numeric>
#include <utility>

#include "base/check.h"
#include "base/hash.h"

namespace ingot::sim {
namespace {

namespace context = boost::context::detail;

constexpr int most_threads = 1024;
constexpr int most_lanes = 64;
constexpr int most_exchanged_bytes = 256;
/// Not a power of two, or the tops of all the stacks would fall in the same sets of the host's cache.
constexpr std::size_t stack_bytes = (256 << 10) + 1088;

enum class State : std::uint8_t { ready, at_wave_barrier, at_block_barrier, finished };

/// The operations at which a wave's lanes meet. An exchange is named by its size in bytes.
constexpr int meeting_sync = -1;
constexpr int meeting_shuffle = -2;

struct PendingCopy {
  char* to;
  int bytes;
  int group;
  std::array<char, 16> data;
};

struct Fiber {
  context::fcontext_t resume = nullptr;
  State state = State::ready;
  /// The line of the block barrier, or the wave's operation.
  int waits_at = 0;
  unsigned exchanges = 0;
  unsigned shuffles = 0;
  int open_group = 0;
  std::vector<PendingCopy> copies;
};

/// Two of each, since a lane may go on to the next meeting while another still reads this one's.
struct WaveMail {
  alignas(16) char exchanged[2][most_lanes * most_exchanged_bytes];
  unsigned shuffled[2][most_lanes];
};

/// The launch in progress.
struct Sm {
  SimulatedMachine machine;
  const gpu::KernelStart* kernel = nullptr;
  int wave_size = 0;
  std::uint64_t random = 0;
  char* stacks = nullptr;
  context::fcontext_t scheduler = nullptr;
  std::array<Fiber, most_threads> fibers;
  std::array<WaveMail, most_threads / 32> mail;
  bool has_waited_for_earlier_kernels = false;
  /// What the running thread did wrong. Signal handlers set these, so they own no memory.
  const char* mistake = nullptr;
  std::optional<const void*> bad_address;
};

std::mutex sm_mutex;
Sm sm;
thread_local bool is_simulating = false;

Fiber& running() { return sm.fibers[sm.machine.thread]; }
int lane() { return sm.machine.thread & (sm.wave_size - 1); }
WaveMail& mail() { return sm.mail[sm.machine.thread >> __builtin_ctz(sm.wave_size)]; }

void suspend(State state, int waits_at) {
  running().state = state;
  running().waits_at = waits_at;
  sm.scheduler = context::jump_fcontext(sm.scheduler, nullptr).fctx;
}

/// Leaves the running thread for good.
void give_up(const char* mistake, std::optional<const void*> address = std::nullopt) {
  sm.mistake = mistake;
  sm.bad_address = address;
  suspend(State::finished, 0);
}

const char* exchange(const void* mine, int bytes) {
  if (bytes < 1 || bytes > most_exchanged_bytes) give_up("exchanged too many bytes");
  char* all = mail().exchanged[running().exchanges++ % 2];
  std::memcpy(all + static_cast<std::ptrdiff_t>(lane()) * bytes, mine, bytes);
  suspend(State::at_wave_barrier, bytes);
  return all;
}

unsigned shuffle(unsigned word, int from) {
  unsigned* all = mail().shuffled[running().shuffles++ % 2];
  all[lane()] = word;
  suspend(State::at_wave_barrier, meeting_shuffle);
  return all[from];
}

/// The destination is garbage from now until the wait, which is the worst that a GPU may do.
void copy_async(void* to, const void* from, int bytes, bool valid) {
  const std::ptrdiff_t offset = static_cast<char*>(to) - sm.machine.shared;
  if (offset < 0 || offset + bytes > sm.kernel->shared_bytes) give_up("copied to outside shared memory,", to);
  if ((offset & (bytes - 1)) != 0) give_up("copied to a misaligned address", to);
  if (valid && (reinterpret_cast<std::uintptr_t>(from) & (bytes - 1)) != 0)
    give_up("copied from a misaligned address", from);
  PendingCopy& copy =
      running().copies.emplace_back(PendingCopy{static_cast<char*>(to), bytes, running().open_group, {}});
  if (valid) std::memcpy(copy.data.data(), from, bytes);
  std::memset(to, poison, bytes);
}

void wait_for_copies(int pending) {
  Fiber& fiber = running();
  auto copy = fiber.copies.begin();
  for (; copy != fiber.copies.end() && copy->group < fiber.open_group - pending; ++copy) {
    std::memcpy(copy->to, copy->data.data(), copy->bytes);
  }
  fiber.copies.erase(fiber.copies.begin(), copy);
}

std::array<struct sigaction, NSIG> earlier_handlers;

void on_signal(int number, siginfo_t* information, void* /*context*/) {
  if (!is_simulating) {
    // The host's own crash: it happens again on return, and goes to whoever had the signal before.
    sigaction(number, &earlier_handlers[number], nullptr);
    if (information->si_code <= 0) raise(number);
  } else if (number == SIGSEGV || number == SIGBUS) {
    give_up("touched memory", information->si_addr);
  } else {
    give_up(number == SIGFPE ? "divided an integer by zero" : "made a misaligned access, or trapped");
  }
}

/// Again on each launch, since a test runner may have installed handlers of its own meanwhile.
void catch_signals() {
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  // The handler leaves without returning, so the signal must stay unblocked.
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  for (const int number : {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE}) {
    struct sigaction earlier = {};
    sigaction(number, &action, &earlier);
    if (earlier.sa_sigaction != on_signal) earlier_handlers[number] = earlier;
  }
}

const HostFunction& function() { return static_cast<const HostFunction&>(*sm.kernel->function); }

void thread_main(context::transfer_t from) {
  sm.scheduler = from.fctx;
  function().entry(sm.kernel->arguments.data());
  suspend(State::finished, 0);
}

[[noreturn]] void fail_block(const std::string& what) {
  const int* block = sm.machine.block;
  fail<DeviceError>("the kernel {} failed in block ({}, {}, {}): {}", function().name, block[0], block[1],
                    block[2], what);
}

/// Visits [0, count) in an order that differs from one call to the next.
template <class Visit>
void in_shuffled_order(std::int64_t count, const Visit& visit) {
  sm.random = hash_combine(sm.random, 0x5bd1e995);
  auto position = static_cast<std::int64_t>((sm.random >> 32) % count);
  auto step = static_cast<std::int64_t>((sm.random & 0xffffffff) % count) | 1;
  while ((count & (count - 1)) != 0 && std::gcd(step, count) != 1) ++step;
  step %= count;
  for (std::int64_t i = 0; i < count; ++i) {
    visit(position);
    position += position + step < count ? step : step - count;
  }
}

void run_thread(int thread) {
  sm.machine.thread = thread;
  Fiber& fiber = sm.fibers[thread];
  is_simulating = true;
  fiber.resume = context::jump_fcontext(fiber.resume, nullptr).fctx;
  is_simulating = false;
  if (sm.mistake == nullptr) return;
  const std::string place = sm.bad_address ? " " + device_memory().locate(*sm.bad_address) : "";
  fail_block(text("thread {} {}{}", thread, std::exchange(sm.mistake, nullptr), place));
}

std::string whereabouts(int thread) {
  const Fiber& fiber = sm.fibers[thread];
  if (fiber.state == State::finished) return text("thread {} has finished", thread);
  if (fiber.state == State::at_block_barrier)
    return text("thread {} waits at the block barrier on line {}", thread, fiber.waits_at);
  if (fiber.waits_at > 0) return text("thread {} waits at an exchange of {} bytes", thread, fiber.waits_at);
  return text("thread {} waits at a {}", thread, fiber.waits_at == meeting_sync ? "wave barrier" : "shuffle");
}

void require_together(int thread, int other) {
  const Fiber& a = sm.fibers[thread];
  const Fiber& b = sm.fibers[other];
  if (a.state != b.state || a.waits_at != b.waits_at) {
    fail_block(text("its threads diverge at a barrier: {}, but {}", whereabouts(thread), whereabouts(other)));
  }
}

/// Runs a wave until it has finished or waits for the rest of the block.
void run_wave(int first) {
  const int lanes = std::min(sm.wave_size, sm.kernel->threads - first);
  do {
    in_shuffled_order(lanes, [&](std::int64_t lane) { run_thread(first + static_cast<int>(lane)); });
    for (int lane = 1; lane < lanes; ++lane) require_together(first, first + lane);
  } while (sm.fibers[first].state == State::at_wave_barrier);
}

void run_block() {
  const int threads = sm.kernel->threads;
  std::memset(sm.machine.shared, poison, sm.kernel->shared_bytes);
  for (int thread = 0; thread < threads; ++thread) {
    Fiber& fiber = sm.fibers[thread];
    fiber.resume = context::make_fcontext(sm.stacks + (thread + 1) * stack_bytes, stack_bytes, thread_main);
    fiber.state = State::ready;
    fiber.exchanges = fiber.shuffles = fiber.open_group = 0;
    fiber.copies.clear();
  }
  // A whole wave that has finished no longer counts at barriers, on any platform.
  for (bool any_waits = true; any_waits;) {
    int waiting = -1;
    in_shuffled_order(divide_up(threads, sm.wave_size), [&](std::int64_t wave) {
      const int first = static_cast<int>(wave) * sm.wave_size;
      if (sm.fibers[first].state != State::finished) run_wave(first);
      if (sm.fibers[first].state == State::finished) return;
      if (waiting >= 0) require_together(waiting, first);
      waiting = first;
    });
    any_waits = waiting >= 0;
  }
}

void check_limits(const gpu::KernelStart& kernel) {
  const SimulatedKernelLimits& limits = function().limits;
  if (kernel.threads < 1 || kernel.threads > std::min(limits.threads, most_threads)) {
    fail<DeviceError>("the kernel {} is built for {} threads, but launched with {}", function().name,
                      limits.threads, kernel.threads);
  }
  INGOT_CHECK(limits.argument_bytes <=
              std::ssize(kernel.arguments) * std::int64_t{sizeof(gpu::KernelStart::Line)});
  INGOT_CHECK(kernel.cluster == 1);
}

}  // namespace

SimulatedMachine& machine() {
  static const bool is_set_up = [] {
    sm.machine = {
        .sync_block = [](int line) { suspend(State::at_block_barrier, line); },
        .sync_wave = [] { suspend(State::at_wave_barrier, meeting_sync); },
        .exchange = exchange,
        .shuffle = shuffle,
        .copy_async = copy_async,
        .commit_copies = [] { ++running().open_group; },
        .wait_for_copies = wait_for_copies,
        .pdl_wait = [] { sm.has_waited_for_earlier_kernels = true; },
    };
    void* stacks = mmap(nullptr, most_threads * stack_bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    sm.stacks = static_cast<char*>(stacks);
    return stacks != MAP_FAILED;
  }();
  if (!is_set_up) fail<OutOfMemoryError>("cannot map the stacks of the simulator's threads");
  return sm.machine;
}

GuardedMemory& device_memory() {
  // Never destroyed, since tensors may outlive any static.
  static auto* memory = new GuardedMemory;
  return *memory;
}

void run_grid(const gpu::KernelStart& kernel, int wave_size, std::uint64_t seed) {
  const std::lock_guard lock(sm_mutex);
  sm.kernel = &kernel;
  sm.wave_size = wave_size;
  sm.random = seed;
  sm.has_waited_for_earlier_kernels = false;
  check_limits(kernel);
  catch_signals();
  // What a launch that failed left behind is not this one's doing.
  device_memory().take_damage();
  const std::shared_ptr<void> shared(device_memory().allocate(kernel.shared_bytes, 1024),
                                     [](void* data) { device_memory().release(data); });
  sm.machine.shared = static_cast<char*>(shared.get());
  const std::array<std::int64_t, 3> grid = {kernel.grid[0], kernel.grid[1], kernel.grid[2]};
  std::copy(kernel.grid.begin(), kernel.grid.end(), sm.machine.grid);
  in_shuffled_order(grid[0] * grid[1] * grid[2], [&](std::int64_t block) {
    for (int axis = 0; axis < 3; block /= grid[axis++])
      sm.machine.block[axis] = static_cast<int>(block % grid[axis]);
    run_block();
  });
  if (const std::string place = device_memory().take_damage(); !place.empty()) {
    fail<DeviceError>("the kernel {} wrote {}", function().name, place);
  }
  if (!sm.has_waited_for_earlier_kernels)
    fail<DeviceError>("the kernel {} never calls pdl_wait", function().name);
}

}  // namespace ingot::sim
