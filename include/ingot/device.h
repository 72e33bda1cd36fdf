#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "ingot/tensor.h"

/// Finding GPUs, and sharing their memory with other libraries. A Device comes from `open_device`, and a
/// stream is a driver's handle, 0 for its default one.
namespace ingot {

/// Adds a place to look for the vendors' libraries, before those of INGOT_LIBRARY_PATH.
void add_library_folder(const std::filesystem::path& folder);

struct DeviceId {
  std::string target;
  int ordinal = 0;
};

/// What the target "auto" runs on. It starts nothing on a GPU.
DeviceId automatic_device();
/// The GPUs of "cuda" or "hip", without opening any. 0 if there is no driver that Ingot can use.
int count_devices(const std::string& target);
/// The GPU that the calling thread has chosen through the vendor's own API. 0 for the other targets.
int current_device(const std::string& target);
DeviceId id_of(const Device& device);

/// A dense tensor in device or pinned memory, which is recycled in the order of the default stream.
Tensor allocate_tensor(Device& device, DType dtype, const Extents& shape, Memory memory = Memory::device);
/// Device memory that is not recycled, and so suits any stream.
std::shared_ptr<void> allocate_bytes(Device& device, std::int64_t bytes);

/// A new stream, whose handle is the pointer. It does not wait for the default one.
std::shared_ptr<void> open_stream(const std::shared_ptr<Device>& device);

/// The kind of memory at any address. What the device's driver does not know counts as the host's.
Memory memory_at(Device& device, const void* address);
/// Waits for every stream of the device, whoever made it.
void synchronize_all_streams(Device& device);

/// What it took for work on one stream to follow what another has queued.
enum class StreamRelation : std::uint8_t {
  /// Nothing: they are one stream, or only the consumer is being captured.
  ordered,
  /// The consumer waits for an event. The producer's later work does not wait for the consumer's.
  joined,
  /// It cannot be done, as the producer is being captured into a graph that the consumer is not.
  captured
};
/// Makes the consumer's later work follow what is on the producer now. The host does not wait.
StreamRelation follow_stream(Device& device, std::uintptr_t producer, std::uintptr_t consumer);

/// Another library's device tensor, marked so that a request on a stream keeps it alive until its work is
/// done.
Tensor import_tensor(const Tensor& foreign);
/// Readies a device tensor for another library: work on `stream` follows the tensor's writer, and its memory
/// is not reused under that work. With no stream, the order is up to that library.
void export_tensor(const Tensor& tensor, std::optional<std::uintptr_t> stream);

}  // namespace ingot
