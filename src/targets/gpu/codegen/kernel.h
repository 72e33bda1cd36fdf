#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "schedule/schedule.h"
#include "tensor/device.h"

namespace ingot::gpu {

/// The device address of each of a schedule's buffers, by buffer number.
using Addresses = std::span<const std::uintptr_t>;

/// A number that is known once a request's sizes are.
using LateSize = std::function<std::int64_t(Bindings)>;
using Grid = std::array<std::int64_t, 3>;

/// 128 opaque bytes that describe a buffer to the chip, such as a TMA tensor map. They are made again when it
/// moves.
struct Descriptor {
  int buffer = 0;
  std::function<void(std::uintptr_t buffer_address, Bindings bindings, std::byte* destination)> encode;
};

/// One launch of one of Ingot's kernels. `source` defines `ingot_kernel`, whose only parameter is
///
///     struct Arguments {
///       Descriptor descriptors[...];  // 128 bytes each; the struct is aligned to 64 if there are any
///       RunState* state;
///       char* pointers[...];
///       long long sizes[...];
///     };
///
/// without the arrays that would be empty. The source holds no name from the model, so equal work shares one
/// kernel.
struct Kernel {
  struct Pointer {
    int buffer = 0;
    Dim byte_offset;
  };

  /// An identifier for profilers and dumps. The kernel's symbol is this name, through `#define ingot_kernel`.
  std::string name;
  std::string source;
  std::vector<Descriptor> descriptors;
  std::vector<Pointer> pointers;
  std::vector<LateSize> sizes;
  /// In blocks: below 2^31 on the first axis, and 2^16 on the others.
  std::function<Grid(Bindings)> grid;
  int threads = 0;
  int shared_bytes = 0;
  /// Blocks launched together along the grid's first axis, on chips that have clusters.
  int cluster = 1;
  /// Whether its blocks wait for each other, and so must all be resident. It needs
  /// `Chip::cooperative_launch`.
  bool is_cooperative = false;
  /// The error message for each fault that the kernel can report. `report_fault(state, base + i)` raises the
  /// i-th, where `base` is the size argument number `fault_base`, which the executable fills in. An
  /// op::Watch has an entry too, which is its node's name, and which `raise_alarm` takes in the same way.
  std::vector<std::string> faults;
  int fault_base = -1;
  /// The size argument, if any, that makes the kernel take its last rows first when it is 1.
  int backwards_argument = -1;
  /// The pointer and the size argument, if any, that name bytes for the kernel to bring into the cache.
  int prefetch_pointer = -1;
  int prefetch_size = -1;
  /// Whether the kernel reads `state->run`, which then has to advance with each run.
  bool uses_run_count = false;
};

/// A call into a vendor's library. Once captured in a graph it is opaque, so it never touches an input or
/// output buffer.
struct LibraryCall {
  std::string name;
  std::vector<int> buffers;
  /// Queues the work. Safe from many threads, and while the stream is being captured.
  std::function<void(Addresses addresses, Bindings bindings, Stream stream)> run;
};

using Launch = std::variant<Kernel, LibraryCall>;

}  // namespace ingot::gpu
