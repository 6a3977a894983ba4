#include "pjrt/array.h"

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "pjrt/table.h"
#include "runtime/trace.h"

namespace jax_aclnn::pjrt {
namespace {

struct Element {
  const char* name;  // As JAX spells it.
  size_t bits;
};

// In the order of PJRT's numbers. An element of fewer than 8 bits takes a byte, as in NumPy.
constexpr Element kElements[] = {{"invalid", 0},
                                 {"bool", 8},
                                 {"int8", 8},
                                 {"int16", 16},
                                 {"int32", 32},
                                 {"int64", 64},
                                 {"uint8", 8},
                                 {"uint16", 16},
                                 {"uint32", 32},
                                 {"uint64", 64},
                                 {"float16", 16},
                                 {"float32", 32},
                                 {"float64", 64},
                                 {"bfloat16", 16},
                                 {"complex64", 64},
                                 {"complex128", 128},
                                 {"float8_e5m2", 8},
                                 {"float8_e4m3fn", 8},
                                 {"float8_e4m3b11fnuz", 8},
                                 {"float8_e5m2fnuz", 8},
                                 {"float8_e4m3fnuz", 8},
                                 {"int4", 4},
                                 {"uint4", 4},
                                 {"token", 0},
                                 {"int2", 2},
                                 {"uint2", 2},
                                 {"float8_e4m3", 8},
                                 {"float8_e3m4", 8},
                                 {"float8_e8m0fnu", 8},
                                 {"float4_e2m1fn", 4},
                                 {"int1", 1},
                                 {"uint1", 1},
                                 {"float6_e2m3fn", 6},
                                 {"float6_e3m2fn", 6}};

const Element& ElementOf(ElementType type) {
  if (type > 0 && static_cast<size_t>(type) < std::size(kElements)) return kElements[type];
  throw Status(kUnimplemented,
               "The npu platform does not know PJRT's element type " + std::to_string(type) + '.');
}

size_t ElementBytes(ElementType type) { return (ElementOf(type).bits + 7) / 8; }

// The spare bits of a byte may hold anything on the host. On the device they extend the sign of a
// signed integer, so that kernels can read it as an int8, and are otherwise 0.
void FillSpareBits(const Element& element, bool for_device, char* bytes, size_t count) {
  const int mask = (1 << element.bits) - 1;
  const int sign = for_device && element.name[0] == 'i' ? 1 << (element.bits - 1) : 0;
  for (size_t i = 0; i < count; ++i)
    bytes[i] = static_cast<char>(((bytes[i] & mask) ^ sign) - sign);
}

void CheckRowMajor(const Buffer_MemoryLayout* layout) {
  if (!layout) return;
  const Buffer_MemoryLayout_Tiled& tiled = layout->tiled;
  const bool is_plain = layout->type == 0 && tiled.num_tiles == 0;
  if (!is_plain ||
      !std::is_sorted(tiled.minor_to_major, tiled.minor_to_major + tiled.minor_to_major_size,
                      std::greater<>())) {
    throw Status(kUnimplemented, "The npu platform keeps every array in row-major layout.");
  }
}

// Appends a strided host array to `packed`, in runs of `run_bytes`.
void Pack(const char* from, const int64_t* dims, const int64_t* strides, size_t rank,
          size_t run_bytes, std::vector<char>& packed) {
  if (rank == 0) return void(packed.insert(packed.end(), from, from + run_bytes));
  for (int64_t i = 0; i < dims[0]; ++i) {
    Pack(from + i * strides[0], dims + 1, strides + 1, rank - 1, run_bytes, packed);
  }
}

Array* Upload(Device& device, ArrayType type, const void* data) {
  Event ready{&device};
  Allocation memory;
  try {
    jax_aclnn::Device& npu = device.npu();
    npu.Use(ready.turns, [&] {
      if (type.is_on_host)
        return void(memory = npu.AllocateOnHost(type.bytes(), PinnedPool::kHost));
      memory = npu.Allocate(type.bytes());
      npu.staging.Upload(*memory, data);
    });
    if (type.is_on_host) {
      std::copy_n(static_cast<const char*>(data), memory->bytes, static_cast<char*>(memory->data));
      ready.turns = {};
    }
  } catch (...) {
    throw CurrentStatus("copying to " + device.name, type.Describe());
  }
  return new Array(std::move(type), std::move(memory), ready);
}

void FromHost(Client_BufferFromHostBuffer& call) {
  Device& device = call.memory ? *call.memory->device : *call.device;
  ArrayType type{
      call.type, {call.dims, call.dims + call.num_dims}, call.memory && call.memory->is_on_host};
  const size_t bytes = type.bytes();
  CheckRowMajor(call.device_layout);

  size_t rank = bytes == 0 ? 0 : call.num_byte_strides, run_bytes = ElementBytes(call.type);
  while (rank > 0 &&
         (call.dims[rank - 1] == 1 || call.byte_strides[rank - 1] == int64_t(run_bytes))) {
    run_bytes *= call.dims[--rank];
  }
  std::vector<char> packed;
  const Element& element = ElementOf(call.type);
  const bool is_copied = rank > 0 || (element.bits < 8 && bytes > 0);
  if (element.bits < 8 && call.num_byte_strides == 0) run_bytes = bytes;
  if (is_copied) {
    packed.reserve(bytes);
    Pack(static_cast<const char*>(call.data), call.dims, call.byte_strides, rank, run_bytes,
         packed);
    if (element.bits < 8) FillSpareBits(element, true, packed.data(), bytes);
  }
  call.buffer = Upload(device, std::move(type), is_copied ? packed.data() : call.data);
  call.done_with_host_buffer = new Event{&device};
}

// The array must be ready.
void Read(Device& device, bool is_on_host, const Buffer& memory, void* to) {
  if (!is_on_host) return device.npu().stream.CopyFinishedToHost(to, memory);
  std::copy_n(static_cast<const char*>(memory.data), memory.bytes, static_cast<char*>(to));
}

// JAX calls this with the GIL held, so any wait is left to the waiter.
void ToHost(Buffer_ToHostBuffer& call) {
  const Array& array = *call.src;
  CheckRowMajor(call.host_layout);
  if (!call.dst) {
    call.dst_size = array.type.bytes();
    call.event = nullptr;
    return;
  }
  if (call.dst_size < array.type.bytes())
    throw Status(kInvalidArgument, "The host array is too small.");
  const auto copy = std::make_shared<std::packaged_task<void()>>(
      [ready = array.ready, memory = array.memory(), to = call.dst,
       is_on_host = array.type.is_on_host, &element = ElementOf(array.type.element)]() mutable {
        const Allocation held = std::move(memory);  // The future keeps this function alive.
        ready.Await();
        Read(*ready.device, is_on_host, *held, to);
        if (element.bits < 8) FillSpareBits(element, false, static_cast<char*>(to), held->bytes);
      });
  Event copied{&array.device()};
  copied.copy = copy->get_future();
  array.ready.IsReady() ? (*copy)() : array.device().waiter.Post([copy] { (*copy)(); });
  call.event = new Event(copied);
}

// Between a device's two memories. It only enqueues.
Array* ChangeSides(const Array& array, const Buffer& from, const ArrayType& type) {
  Event ready = array.ready;
  ready.turns = {};
  Allocation memory;
  jax_aclnn::Device& npu = array.device().npu();
  npu.Use(ready.turns, [&] {
    if (const auto fault = npu.stream.turns().FaultIn(array.ready.turns)) throw *fault;
    memory = type.is_on_host ? npu.AllocateOnHost(from.bytes) : npu.Allocate(from.bytes);
    npu.stream.EnqueueCopy(*memory, from.data,
                           type.is_on_host ? acl::kDeviceToHost : acl::kHostToDevice);
    type.is_on_host ? RecordTransfer(0, from.bytes) : RecordTransfer(from.bytes, 0);
  });
  return new Array(type, std::move(memory), ready);
}

// Null if it must go through ordinary host memory.
Array* CopyDirectly(const Array& array, const Allocation& memory, Device& target,
                    const ArrayType& type) {
  if (&target == &array.device()) {
    if (type.is_on_host == array.type.is_on_host) return new Array(type, memory, array.ready);
    return ChangeSides(array, *memory, type);
  }
  array.ready.Await();
  jax_aclnn::Device& source = array.device().npu();
  if (type.is_on_host || array.type.is_on_host ||
      !source.runtime.peers.Connect(source, target.npu())) {
    return nullptr;
  }
  return new Array(type, Peers::Copy(source, *memory, target.npu()), {&target});
}

}  // namespace

ElementType ElementNamed(std::string_view name) {
  const auto is_named = [&](const Element& element) { return element.name == name; };
  const Element* found = std::find_if(std::begin(kElements), std::end(kElements), is_named);
  if (found != std::end(kElements)) return ElementType(found - kElements);
  throw Status(kUnimplemented, "The npu platform has no " + std::string(name) + '.');
}

size_t ArrayType::bytes() const {
  size_t bytes = ElementBytes(element);
  for (const int64_t size : dims) bytes *= size;
  return bytes;
}

std::string ArrayType::Describe() const { return ElementOf(element).name + FormatShape(dims); }

Array* Array::CopyTo(const MemorySpace& space) const {
  const Allocation held = memory();
  Device& target = *space.device;
  const ArrayType moved{type.element, type.dims, space.is_on_host};
  try {
    if (Array* copy = CopyDirectly(*this, held, target, moved)) return copy;
  } catch (...) {
    throw CurrentStatus("copying to " + target.name, moved.Describe());
  }
  std::vector<char> bytes(held->bytes);
  Read(device(), type.is_on_host, *held, bytes.data());
  return Upload(target, moved, bytes.data());
}

Allocation Array::memory() const {
  std::lock_guard lock(mutex_);
  if (!memory_) throw Status(kInvalidArgument, "Buffer has been deleted or donated.");
  return memory_;
}

bool Array::IsDeleted() const {
  std::lock_guard lock(mutex_);
  return !memory_;
}

void Array::Delete() {
  std::lock_guard lock(mutex_);
  memory_ = nullptr;
}

void Array::Restore(Allocation memory) {
  std::lock_guard lock(mutex_);
  memory_ = std::move(memory);
}

void AddArrayFunctions(Table& table) {
  table.Set(FromHost);
  table.Set(ToHost);
  table.Set(
      +[](Buffer_CopyToMemory& call) { call.dst_buffer = call.buffer->CopyTo(*call.dst_memory); });
  table.Set(+[](Buffer_Destroy& call) { delete call.buffer; });
  table.Set(+[](Buffer_Delete& call) { call.buffer->Delete(); });
  table.Set(+[](Buffer_IsDeleted& call) { call.is_deleted = call.buffer->IsDeleted(); });
  table.Set(+[](Buffer_ElementType& call) { call.type = call.buffer->type.element; });
  table.Set(
      +[](Buffer_Dimensions& call) { Lend(call.buffer->type.dims, call.dims, call.num_dims); });
  table.Set(+[](Buffer_UnpaddedDimensions& call) {
    Lend(call.buffer->type.dims, call.unpadded_dims, call.num_dims);
  });
  table.Set(+[](Buffer_DynamicDimensionIndices& call) {
    call.dynamic_dim_indices = nullptr;
    call.num_dynamic_dims = 0;
  });
  table.Set(+[](Buffer_OnDeviceSizeInBytes& call) {
    call.on_device_size_in_bytes = call.buffer->type.bytes();
  });
  table.Set(+[](Buffer_Device& call) { call.device = &call.buffer->device(); });
  table.Set(+[](Buffer_Memory& call) {
    call.memory = call.buffer->device().memories[call.buffer->type.is_on_host];
  });
  table.Set(+[](Buffer_IsOnCpu& call) { call.is_on_cpu = false; });
  table.Set(+[](Buffer_ReadyEvent& call) {
    // JAX dies if this fails, so the event carries any failure.
    call.event = new Event(call.buffer->ready);
    if (Status* deleted = Attempt([&] { call.buffer->memory(); }))
      call.event->failure.reset(deleted);
  });
  table.Set(+[](Buffer_UnsafePointer& call) {
    call.buffer_pointer = reinterpret_cast<uintptr_t>(call.buffer->memory()->data);
  });
  table.Set(+[](Buffer_IncreaseExternalReferenceCount&) {
    throw Status(kUnimplemented,
                 "The npu platform does not lend an array's memory to other libraries, as DLPack "
                 "would. Copy it to the host with numpy.asarray.");
  });
}

}  // namespace jax_aclnn::pjrt
