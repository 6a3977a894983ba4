#include "pjrt/array.h"

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "pjrt/table.h"

namespace jax_aclnn::pjrt {
namespace {

// As JAX spells them, in the order of PJRT's numbers.
constexpr const char* kTypeNames[] = {"invalid",
                                      "bool",
                                      "int8",
                                      "int16",
                                      "int32",
                                      "int64",
                                      "uint8",
                                      "uint16",
                                      "uint32",
                                      "uint64",
                                      "float16",
                                      "float32",
                                      "float64",
                                      "bfloat16",
                                      "complex64",
                                      "complex128",
                                      "float8_e5m2",
                                      "float8_e4m3fn",
                                      "float8_e4m3b11fnuz",
                                      "float8_e5m2fnuz",
                                      "float8_e4m3fnuz",
                                      "int4",
                                      "uint4",
                                      "token",
                                      "int2",
                                      "uint2",
                                      "float8_e4m3",
                                      "float8_e3m4",
                                      "float8_e8m0fnu",
                                      "float4_e2m1fn",
                                      "int1",
                                      "uint1",
                                      "float6_e2m3fn",
                                      "float6_e3m2fn"};

size_t ElementBytes(ElementType type) {
  switch (type) {
    case kToken:
      return 0;
    case kPred:
    case kS8:
    case kU8:
      return 1;
    case kS16:
    case kU16:
    case kF16:
    case kBf16:
      return 2;
    case kS32:
    case kU32:
    case kF32:
      return 4;
    case kS64:
    case kU64:
      return 8;
    default:
      const bool is_known = static_cast<size_t>(type) < std::size(kTypeNames);
      throw Status(kUnimplemented,
                   "The npu platform has no " +
                       std::string(is_known ? kTypeNames[type] : "such type") +
                       ". It has bool, integers of 8 to 64 bits, float16, bfloat16 and float32. "
                       "Convert the array, or keep it on the CPU.");
  }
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
      memory = npu.Allocate(type.bytes());
      npu.staging.Upload(*memory, data);
    });
  } catch (...) {
    throw CurrentStatus("copying to " + device.name,
                        kTypeNames[type.element] + FormatShape(type.dims));
  }
  return new Array(std::move(type), std::move(memory), ready);
}

void FromHost(Client_BufferFromHostBuffer& call) {
  Device& device = call.memory ? *call.memory->device : *call.device;
  ArrayType type{call.type, {call.dims, call.dims + call.num_dims}};
  const size_t bytes = type.bytes();
  CheckRowMajor(call.device_layout);

  size_t rank = bytes == 0 ? 0 : call.num_byte_strides, run_bytes = ElementBytes(call.type);
  while (rank > 0 &&
         (call.dims[rank - 1] == 1 || call.byte_strides[rank - 1] == int64_t(run_bytes))) {
    run_bytes *= call.dims[--rank];
  }
  std::vector<char> packed;
  if (rank > 0) {
    packed.reserve(bytes);
    Pack(static_cast<const char*>(call.data), call.dims, call.byte_strides, rank, run_bytes,
         packed);
  }
  call.buffer = Upload(device, std::move(type), rank > 0 ? packed.data() : call.data);
  call.done_with_host_buffer = new Event{&device};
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
      [ready = array.ready, memory = array.memory(), to = call.dst]() mutable {
        const Allocation held = std::move(memory);  // The future keeps this function alive.
        ready.Await();
        ready.device->npu().stream.CopyFinishedToHost(to, *held);
      });
  Event copied{&array.device()};
  copied.copy = copy->get_future();
  array.ready.IsReady() ? (*copy)() : array.device().waiter.Post([copy] { (*copy)(); });
  call.event = new Event(copied);
}

void CopyToMemory(Buffer_CopyToMemory& call) {
  const Array& array = *call.buffer;
  const Allocation memory = array.memory();
  Device& target = *call.dst_memory->device;
  if (&target == &array.device()) {
    call.dst_buffer = new Array(array.type, memory, array.ready);
    return;
  }
  // Through the host, because not every pair of NPUs can reach each other.
  std::vector<char> bytes(memory->bytes);
  array.ready.Await();
  array.device().npu().stream.CopyFinishedToHost(bytes.data(), *memory);
  call.dst_buffer = Upload(target, array.type, bytes.data());
}

}  // namespace

size_t ArrayType::bytes() const {
  size_t bytes = ElementBytes(element);
  for (const int64_t size : dims) bytes *= size;
  return bytes;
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
  table.Set(CopyToMemory);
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
  table.Set(+[](Buffer_Memory& call) { call.memory = &call.buffer->device().memory; });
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
