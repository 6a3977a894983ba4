#include "executor/foreign.h"

#include <algorithm>
#include <deque>
#include <list>

#include "xla/ffi/api/c_api.h"

// XLA leaves these two to whoever calls a handler.
struct XLA_FFI_Error : jax_aclnn::executor::Failure {
  XLA_FFI_Error(Failure failure) : Failure(std::move(failure)) {}
};

struct XLA_FFI_ExecutionContext {
  jax_aclnn::Device& device;
  const jax_aclnn::Buffer workspace;
  void* stream = nullptr;
  size_t taken_bytes = 0;
  std::vector<jax_aclnn::Allocation> more = {};  // Reused in stream order after the call.
};

namespace jax_aclnn::executor {
namespace {

template <typename Arguments>
XLA_FFI_Error* Unsupported(Arguments*) {
  return new XLA_FFI_Error({kUnimplemented,
                            "The npu platform gives an FFI handler only its stream, its device's "
                            "number and scratch memory."});
}

XLA_FFI_Error* AllocateScratch(XLA_FFI_DeviceMemory_Allocate_Args* call) {
  try {
    constexpr size_t kAlignment = 64;  // Of aclrtMalloc.
    XLA_FFI_ExecutionContext& context = *call->ctx;
    const size_t alignment = std::max(call->alignment, kAlignment);
    if (std::max(call->size, alignment) > SIZE_MAX / 4) {
      throw Failure(kResourceExhausted, "No NPU has so much memory.");
    }
    const size_t bytes = call->size + alignment - kAlignment;
    uintptr_t address = reinterpret_cast<uintptr_t>(context.workspace.data) + context.taken_bytes;
    if (context.taken_bytes + Padded(bytes) > context.workspace.bytes) {
      const Allocation& more = context.more.emplace_back(context.device.Allocate(bytes));
      address = reinterpret_cast<uintptr_t>(more->data);
    }
    context.taken_bytes += Padded(bytes);
    call->data = reinterpret_cast<void*>((address + alignment - 1) / alignment * alignment);
    return nullptr;
  } catch (...) {
    return new XLA_FFI_Error(CurrentFailure());
  }
}

// A handler that was built with newer headers knows more functions than ours do.
struct FfiTable {
  FfiTable() {
    api.struct_size = XLA_FFI_Api_STRUCT_SIZE;
    api.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                       XLA_FFI_API_MINOR};
    api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* call) {
      return new XLA_FFI_Error({static_cast<Code>(call->errc), call->message});
    };
    api.XLA_FFI_Error_GetMessage = [](XLA_FFI_Error_GetMessage_Args* call) {
      call->message = call->error->message.c_str();
    };
    api.XLA_FFI_Error_Destroy = [](XLA_FFI_Error_Destroy_Args* call) { delete call->error; };
    api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* call) -> XLA_FFI_Error* {
      call->stream = call->ctx->stream;
      return nullptr;
    };
    api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* call) -> XLA_FFI_Error* {
      call->device_ordinal = call->ctx->device.hardware_id;
      return nullptr;
    };
    api.XLA_FFI_DeviceMemory_Allocate = AllocateScratch;
    api.XLA_FFI_DeviceMemory_Free = [](XLA_FFI_DeviceMemory_Free_Args*) -> XLA_FFI_Error* {
      return nullptr;
    };
    api.XLA_FFI_Handler_Register = Unsupported;
    api.XLA_FFI_Type_Register = Unsupported;
    api.XLA_FFI_ExecutionContext_Get = Unsupported;
    api.XLA_FFI_State_Set = Unsupported;
    api.XLA_FFI_State_Get = Unsupported;
    api.XLA_FFI_ThreadPool_Schedule = Unsupported;
    api.XLA_FFI_ThreadPool_NumThreads = Unsupported;
    api.XLA_FFI_Future_Create = Unsupported;
    api.XLA_FFI_Future_SetAvailable = Unsupported;
    api.XLA_FFI_Future_SetError = Unsupported;
    api.XLA_FFI_RunId_Get = Unsupported;
    later_functions.fill(Unsupported);
  }

  XLA_FFI_Api api{};
  std::array<XLA_FFI_Error* (*)(void*), 32> later_functions;
};

// The attributes in XLA's form. It points into the originals.
class EncodedAttributes {
 public:
  explicit EncodedAttributes(const std::vector<ForeignAttribute>& attributes) {
    for (const ForeignAttribute& attribute : attributes) {
      kinds_.push_back(static_cast<XLA_FFI_AttrType>(attribute.kind));
      names_.push_back(Span(attribute.name));
      values_.push_back(Encode(attribute));
    }
    all = {XLA_FFI_Attrs_STRUCT_SIZE,
           nullptr,
           static_cast<int64_t>(kinds_.size()),
           kinds_.data(),
           names_.data(),
           values_.data()};
  }

  XLA_FFI_Attrs all;

 private:
  XLA_FFI_ByteSpan* Span(const std::string& text) {
    return &spans_.emplace_back(XLA_FFI_ByteSpan{text.data(), text.size()});
  }

  void* Encode(const ForeignAttribute& attribute) {
    const auto dtype = static_cast<XLA_FFI_DataType>(attribute.dtype);
    void* const bytes = const_cast<char*>(attribute.bytes.data());
    switch (attribute.kind) {
      case XLA_FFI_AttrType_STRING:
        return Span(attribute.bytes);
      case XLA_FFI_AttrType_SCALAR:
        return &scalars_.emplace_back(XLA_FFI_Scalar{dtype, bytes});
      case XLA_FFI_AttrType_ARRAY:
        return &arrays_.emplace_back(XLA_FFI_Array{dtype, attribute.count, bytes});
      default:
        return &dictionaries_.emplace_back(attribute.members).all;
    }
  }

  std::vector<XLA_FFI_AttrType> kinds_;
  std::vector<XLA_FFI_ByteSpan*> names_;
  std::vector<void*> values_;
  std::list<XLA_FFI_ByteSpan> spans_;
  std::list<XLA_FFI_Scalar> scalars_;
  std::list<XLA_FFI_Array> arrays_;
  std::list<EncodedAttributes> dictionaries_;
};

}  // namespace

uint64_t CallForeignHandler(const ForeignCall& call, const std::vector<Buffer>& slots,
                            Buffer workspace, Device& device) {
  static const FfiTable table;
  std::deque<XLA_FFI_Buffer> buffers;
  const auto encode = [&](const std::vector<ForeignBuffer>& list) {
    std::vector<void*> pointers;
    for (const auto& [slot, dtype, dims] : list) {
      buffers.push_back({XLA_FFI_Buffer_STRUCT_SIZE, nullptr, static_cast<XLA_FFI_DataType>(dtype),
                         slots[slot].data, static_cast<int64_t>(dims.size()),
                         const_cast<int64_t*>(dims.data())});
      pointers.push_back(&buffers.back());
    }
    return pointers;
  };
  std::vector<void*> operands = encode(call.operands), results = encode(call.results);
  std::vector operand_kinds(operands.size(), XLA_FFI_ArgType_BUFFER);
  std::vector result_kinds(results.size(), XLA_FFI_RetType_BUFFER);
  const EncodedAttributes attributes(call.attributes);

  XLA_FFI_ExecutionContext context{device, workspace};
  device.stream.EnqueueForeign([&](acl::Stream handle) {
    context.stream = handle;
    XLA_FFI_CallFrame frame = {
        XLA_FFI_CallFrame_STRUCT_SIZE,
        nullptr,
        &table.api,
        &context,
        XLA_FFI_ExecutionStage_EXECUTE,
        {XLA_FFI_Args_STRUCT_SIZE, nullptr, static_cast<int64_t>(operands.size()),
         operand_kinds.data(), operands.data()},
        {XLA_FFI_Rets_STRUCT_SIZE, nullptr, static_cast<int64_t>(results.size()),
         result_kinds.data(), results.data()},
        attributes.all,
        nullptr};
    const std::unique_ptr<XLA_FFI_Error> error(
        reinterpret_cast<XLA_FFI_Handler*>(call.handler)(&frame));
    if (error) throw Failure(error->code, call.target + ": " + error->message);
  });
  return context.taken_bytes;
}

}  // namespace jax_aclnn::executor
