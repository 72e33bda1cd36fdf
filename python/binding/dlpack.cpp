#include "dlpack.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <type_traits>
#include <unordered_map>

#include "dlpack_abi.h"

namespace ingot::python::dlpack {
namespace {

struct TypeCode {
  DType dtype;
  std::uint8_t code;
};

constexpr TypeCode type_codes[] = {
    {DType::f32, 2},     {DType::f16, 2},         {DType::f64, 2},     {DType::bf16, 4},
    {DType::i64, 0},     {DType::i32, 0},         {DType::i16, 0},     {DType::i8, 0},
    {DType::i4, 0},      {DType::i2, 0},          {DType::u64, 1},     {DType::u32, 1},
    {DType::u16, 1},     {DType::u8, 1},          {DType::u4, 1},      {DType::u2, 1},
    {DType::boolean, 6}, {DType::f8e4m3fn, 10},   {DType::f8e5m2, 12}, {DType::f8e4m3fnuz, 11},
    {DType::f8e8m0, 14}, {DType::f8e5m2fnuz, 13}, {DType::f6e2m3, 15}, {DType::f6e3m2, 16},
    {DType::f4e2m1, 17},
};

struct Platform {
  std::int32_t kind;
  const char* name;
  /// The number by which `__dlpack__` knows the driver's default stream.
  Stream default_stream;
};

constexpr Platform platforms[] = {
    {cuda, "cuda", 1}, {cuda_managed, "cuda", 1}, {rocm, "hip", 0}, {extension, "sim", 0}};

/// Null for the host's memory.
const Platform* platform_of(std::int32_t kind, const Use& use) {
  if (kind == cpu || kind == cuda_host || kind == rocm_host) return nullptr;
  for (const Platform& platform : platforms) {
    if (platform.kind == kind) return &platform;
  }
  throw InputError(fmt::format(
      "{} '{}' is on a device of DLPack type {}, but must be on the host or a GPU that Ingot runs on",
      use.role, use.name, kind));
}

DType dtype_of(ElementType type, std::uint64_t flags, const Use& use) {
  const bool is_packed = type.bits < 8 && (flags & Loan::padded_to_bytes) == 0;
  for (const TypeCode& known : type_codes) {
    if (known.code == type.code && bits_of(known.dtype) == type.bits && type.lanes == 1 && !is_packed)
      return known.dtype;
  }
  throw InputError(
      fmt::format("{} '{}' has elements that Ingot lacks: DLPack type code {}, {} bits, {} lanes", use.role,
                  use.name, int{type.code}, int{type.bits}, type.lanes));
}

/// Takes over a loan, which ends with the tensor's last copy.
template <class AnyLoan>
Tensor adopt(AnyLoan* loan, const Use& use) {
  auto owner = python_owner(loan, [](void* resource) {
    auto* ended = static_cast<AnyLoan*>(resource);
    if (ended->release != nullptr) ended->release(ended);
  });
  std::uint64_t flags = 0;
  if constexpr (std::is_same_v<AnyLoan, Loan>) {
    if (loan->version.major != Version{}.major)
      throw InputError(fmt::format("{} '{}' uses DLPack {}, but Ingot reads version 1", use.role, use.name,
                                   loan->version.major));
    flags = loan->flags;
  }
  if (use.writes && (flags & (Loan::read_only | Loan::copied)) != 0)
    throw InputError(fmt::format("{} '{}' is read-only, but must be writable", use.role, use.name));

  const View& view = loan->view;
  const Platform* platform = platform_of(view.place.kind, use);
  // PyTorch lends fake and distributed tensors, and those whose storage has been freed, as offsets from null.
  constexpr std::uintptr_t lowest_mapped_address = 64 << 10;
  if (reinterpret_cast<std::uintptr_t>(view.data) < lowest_mapped_address &&
      std::find(view.shape, view.shape + view.rank, 0) == view.shape + view.rank)
    throw InputError(fmt::format("{} '{}' has no memory of its own to share", use.role, use.name));
  return {dtype_of(view.type, flags, use),
          Extents(view.shape, view.shape + view.rank),
          view.strides != nullptr ? Extents(view.strides, view.strides + view.rank) : Extents(),
          static_cast<char*>(view.data) + view.byte_offset,
          std::move(owner),
          platform != nullptr ? Memory::device : Memory::host,
          platform != nullptr ? device_of(platform->name, view.place.ordinal) : nullptr};
}

template <class AnyLoan>
Tensor consume(nb::handle capsule, const Use& use) {
  void* loan = PyCapsule_GetPointer(capsule.ptr(), AnyLoan::capsule_name);
  if (loan == nullptr || PyCapsule_SetName(capsule.ptr(), AnyLoan::used_capsule_name) != 0)
    throw nb::python_error();
  return adopt(static_cast<AnyLoan*>(loan), use);
}

/// Null if the type has none, or inherits it but has a `__dlpack__` of its own.
const ExchangeTable* find_exchange_table(nb::handle type) {
  constexpr const char* name = "__dlpack_c_exchange_api__";
  for (const nb::handle base : type.attr("__mro__")) {
    const nb::object members = base.attr("__dict__");
    if (PyMapping_HasKeyString(members.ptr(), name) != 0) break;
    if (PyMapping_HasKeyString(members.ptr(), "__dlpack__") != 0) return nullptr;
  }
  const nb::object capsule = nb::getattr(type, name, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), ExchangeTable::capsule_name) == 0) return nullptr;
  const auto* table =
      static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), ExchangeTable::capsule_name));
  while (table != nullptr && table->version.major != Version{}.major) table = table->older;
  return table;
}

/// The same, remembered.
const ExchangeTable* exchange_table(nb::handle type) {
  constexpr std::size_t most_types = 64;
  // Guarded by the GIL, and never destroyed. Each entry holds its type, so that no other takes the address.
  static auto* known = new std::unordered_map<PyObject*, std::pair<nb::object, const ExchangeTable*>>;
  if (const auto found = known->find(type.ptr()); found != known->end()) return found->second.second;
  const ExchangeTable* table = find_exchange_table(type);
  // Dropping a type may run any code, so the map is emptied first.
  if (known->size() >= most_types) std::exchange(*known, {}).clear();
  known->try_emplace(type.ptr(), nb::borrow(type), table);
  return table;
}

StreamRelation follow(const Consumer::Producer& producer, Stream stream) {
  void* current = nullptr;
  if (producer.library->current_stream(producer.place.kind, producer.place.ordinal, &current) != 0)
    throw nb::python_error();
  return follow_stream(*producer.device, reinterpret_cast<Stream>(current), stream);
}

/// Makes the consumer's stream follow the library's current one on this device, unless it already does.
StreamRelation follow_once(const ExchangeTable* library, Place place, const std::shared_ptr<Device>& device,
                           Consumer& consumer) {
  auto producer = std::ranges::find_if(consumer.producers, [&](const Consumer::Producer& known) {
    return known.library == library && known.device == device;
  });
  if (producer == consumer.producers.end())
    producer = consumer.producers.insert(producer, {library, place, device});
  if (!producer->relation) producer->relation = follow(*producer, consumer.stream);
  return *producer->relation;
}

Place place_of(const Tensor& tensor) {
  if (tensor.on_host()) return {cpu, 0};
  const DeviceId id = id_of(*tensor.device());
  for (const Platform& platform : platforms) {
    if (id.target == platform.name) return {platform.kind, id.ordinal};
  }
  throw InternalError(fmt::format("a bug in Ingot: DLPack has no device type for '{}'", id.target));
}

View view_of(const Tensor& tensor) {
  ElementType type{.bits = static_cast<std::uint8_t>(bits_of(tensor.dtype())), .lanes = 1};
  for (const TypeCode& known : type_codes) {
    if (known.dtype == tensor.dtype()) type.code = known.code;
  }
  return {.data = tensor.data(),
          .place = place_of(tensor),
          .rank = tensor.rank(),
          .type = type,
          .shape = const_cast<std::int64_t*>(tensor.shape().data()),
          .strides = const_cast<std::int64_t*>(tensor.strides().data())};
}

template <class AnyLoan>
nb::object make_capsule(const Tensor& tensor, AnyLoan terms) {
  struct Context {
    Tensor tensor;
    AnyLoan loan;
  };
  auto* context = new Context{tensor, terms};
  context->loan.view = view_of(context->tensor);
  context->loan.context = context;
  context->loan.release = [](AnyLoan* loan) { delete static_cast<Context*>(loan->context); };
  return nb::steal(PyCapsule_New(&context->loan, AnyLoan::capsule_name, [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, AnyLoan::capsule_name) == 0) return;  // A consumer has renamed it.
    auto* loan = static_cast<AnyLoan*>(PyCapsule_GetPointer(capsule, AnyLoan::capsule_name));
    loan->release(loan);
  }));
}

void prepare_for_consumer(const Tensor& tensor, nb::handle stream) {
  if (tensor.on_host()) return;
  constexpr std::int64_t unordered = -1;
  const std::int64_t number = stream.is_none() ? 0 : nb::cast<std::int64_t>(stream);
  const Unlocked unlocked;
  export_tensor(tensor, number != unordered ? std::optional(static_cast<Stream>(number)) : std::nullopt);
}

Tensor copy_of(const Tensor& tensor, bool to_host) {
  const Unlocked unlocked;
  Tensor result = to_host ? Tensor::empty(tensor.dtype(), tensor.shape())
                          : allocate_tensor(*tensor.device(), tensor.dtype(), tensor.shape());
  copy(tensor, result);
  return result;
}

/// A view may start any way into a storage that has been freed, and its address is then that offset. Only an
/// address that is low enough to be one costs a call.
void require_storage(nb::handle object, const Tensor& tensor, const Use& use) {
  constexpr std::uintptr_t beyond_any_offset = std::uintptr_t{1} << 44;
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data());
  if (address >= beyond_any_offset || tensor.elements() == 0 || !nb::hasattr(object, "storage_offset"))
    return;
  if (address == nb::cast<std::uintptr_t>(object.attr("storage_offset")()) * size_of(tensor.dtype()))
    throw InputError(fmt::format("{} '{}' has no memory of its own to share", use.role, use.name));
}

}  // namespace

std::optional<Tensor> borrow_directly(nb::handle object, const Use& use) {
  const ExchangeTable* table = exchange_table(object.type());
  if (table == nullptr) return std::nullopt;
  Loan* loan = nullptr;
  if (table->lend(object.ptr(), &loan) != 0) throw nb::python_error();
  Tensor tensor = adopt(loan, use);
  require_storage(object, tensor, use);
  if (tensor.on_host()) return tensor;
  Consumer lone;
  Consumer& consumer = use.consumer != nullptr ? *use.consumer : lone;
  const StreamRelation relation = follow_once(table, loan->view.place, tensor.device(), consumer);
  if (relation == StreamRelation::captured) {
    throw InputError(
        fmt::format("{} '{}' comes from a stream that is being captured, so the call needs that as `stream`",
                    use.role, use.name));
  }
  // The library reuses a dropped tensor's memory in the order of its own stream.
  if (relation == StreamRelation::joined || consumer.keeps_arrays) return import_tensor(tensor);
  return tensor;
}

Tensor borrow_capsule(nb::handle object, const Use& use) {
  // PyTorch lends no tensor that requires a gradient.
  const bool has_gradient = nb::getattr(object, "requires_grad", nb::none()).ptr() == Py_True;
  const nb::object source = has_gradient ? object.attr("detach")() : nb::borrow(object);
  const nb::int_ kind(source.attr("__dlpack_device__")()[0]);
  nb::object stream = nb::none();
  // Handles up to this one follow the default stream, and libraries do not all know them by their own
  // numbers.
  constexpr Stream per_thread_stream = 2;
  const Stream own = use.consumer != nullptr ? use.consumer->stream : 0;
  if (const Platform* platform = platform_of(nb::cast<std::int32_t>(kind), use))
    stream = nb::int_(own > per_thread_stream ? own : platform->default_stream);

  nb::object capsule;
  nb::dict keywords;
  keywords["stream"] = stream;
  keywords["max_version"] = nb::make_tuple(Version{}.major, Version{}.minor);
  try {
    capsule = source.attr("__dlpack__")(**keywords);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    nb::del(keywords["max_version"]);  // The protocol before version 1.
    capsule = source.attr("__dlpack__")(**keywords);
  }
  const Tensor tensor = PyCapsule_IsValid(capsule.ptr(), Loan::capsule_name) != 0
                            ? consume<Loan>(capsule, use)
                            : consume<LegacyLoan>(capsule, use);
  require_storage(source, tensor, use);
  return import_tensor(tensor);
}

nb::tuple place_of(const Array& array) {
  const Place place = place_of(array.tensor);
  return nb::make_tuple(place.kind, place.ordinal);
}

nb::object lend(const Array& array, nb::handle stream, nb::handle max_version, nb::handle place,
                nb::handle copy) {
  const bool moves = !place.is_none() && !place.equal(place_of(array));
  if (moves && !place.equal(nb::make_tuple(std::int32_t{cpu}, 0)))
    throw nb::buffer_error("a Tensor can be exported only to its own device or to the host");
  if (moves && copy.ptr() == Py_False) throw nb::buffer_error("exporting to the host needs a copy");
  const bool copies = moves || copy.ptr() == Py_True;
  const Tensor tensor = copies ? copy_of(array.tensor, moves || array.tensor.on_host()) : array.tensor;
  prepare_for_consumer(tensor, stream);

  const bool is_padded = bits_of(tensor.dtype()) < 8;
  if (!max_version.is_none() && nb::cast<int>(max_version[0]) >= 1)
    return make_capsule(tensor,
                        Loan{.flags = (copies ? Loan::copied : 0) | (is_padded ? Loan::padded_to_bytes : 0)});
  if (is_padded) throw nb::buffer_error("elements narrower than a byte need DLPack 1.1 or later");
  return make_capsule(tensor, LegacyLoan{});
}

}  // namespace ingot::python::dlpack

void ingot::python::Consumer::follow_again(Stream later) const {
  for (const Producer& producer : producers) {
    if (dlpack::follow(producer, later) == StreamRelation::captured) {
      throw InputError(
          "the request's arrays come from a stream that is being captured, so the call needs that as "
          "`stream`");
    }
  }
}
