#include "tests/harness.h"

#include <deque>
#include <memory>

struct XLA_FFI_Error {
  XLA_FFI_Error_Code code;
  std::string message;
};

struct XLA_FFI_ExecutionContext {
  int32_t ordinal;
  aclrtStream stream;
};

namespace {

XLA_FFI_Api MakeApi() {
  XLA_FFI_Api api{};
  api.struct_size = XLA_FFI_Api_STRUCT_SIZE;
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* args) {
    return new XLA_FFI_Error{args->errc, args->message};
  };
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = args->ctx->stream;
    return nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* args) -> XLA_FFI_Error* {
    args->device_ordinal = args->ctx->ordinal;
    return nullptr;
  };
  return api;
}

// Bit by bit, where the handler uses a table.
uint32_t Crc32(const std::string& text) {
  uint32_t crc = 0xFFFFFFFF;
  for (const unsigned char byte : text) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc & 1) ? (crc >> 1) ^ 0xEDB88320 : crc >> 1;
  }
  return ~crc;
}

struct Buffers {
  explicit Buffers(std::vector<Array>& arrays) {
    for (Array& array : arrays) {
      pointers.push_back(&storage.emplace_back(
          XLA_FFI_Buffer{XLA_FFI_Buffer_STRUCT_SIZE, nullptr, array.dtype,
                         array.device ? array.device : array.bytes.data(),
                         static_cast<int64_t>(array.dims.size()), array.dims.data()}));
    }
  }
  int64_t size() const { return pointers.size(); }

  std::deque<XLA_FFI_Buffer> storage;
  std::vector<void*> pointers;
};

}  // namespace

Array Array::F32(Dims dims, const Floats& values) {
  size_t count = 1;
  for (const int64_t size : dims) count *= size;
  Array array(XLA_FFI_DataType_F32, std::move(dims), count * sizeof(float));
  if (values.empty()) return array;
  CHECK_EQ(values.size(), count);
  std::memcpy(array.bytes.data(), values.data(), array.bytes.size());
  return array;
}

Floats Array::floats() const {
  Floats values(bytes.size() / sizeof(float));
  if (device) {
    CHECK_EQ(jax_aclnn_emulator_read(values.data(), device, bytes.size()), 0);
  } else if (!bytes.empty()) {
    std::memcpy(values.data(), bytes.data(), bytes.size());
  }
  return values;
}

CustomCall::CustomCall(std::string kernel, std::string arguments, std::vector<Array> operands,
                       std::vector<Array> results)
    : attributes{{"version", int64_t{1}}, {"library", std::string("emulator")},
                 {"kernel", kernel},      {"chips", std::string()},
                 {"device", int64_t{-1}}, {"deterministic", false}},
      operands(std::move(operands)),
      results(std::move(results)) {
  SetArguments(std::move(arguments));
}

void CustomCall::SetArguments(std::string arguments) {
  attributes["checksum"] = int64_t{Crc32(Text("kernel") + '\n' + arguments)};
  attributes["arguments"] = std::move(arguments);
}

std::string CustomCall::Run(XLA_FFI_Handler* handler) {
  // Each string gets an allocation of its exact size, so that a sanitizer sees any overrun.
  std::deque<std::vector<char>> strings;
  std::deque<XLA_FFI_ByteSpan> spans;
  const auto span = [&](const std::string& text) {
    const char* bytes = strings.emplace_back(text.begin(), text.end()).data();
    return &spans.emplace_back(XLA_FFI_ByteSpan{bytes, text.size()});
  };
  std::deque<XLA_FFI_Scalar> scalars;
  std::vector<XLA_FFI_AttrType> types;
  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<void*> values;
  for (auto& [name, value] : attributes) {  // In sorted order, as XLA passes them.
    names.push_back(span(name));
    const auto* text = std::get_if<std::string>(&value);
    types.push_back(text ? XLA_FFI_AttrType_STRING : XLA_FFI_AttrType_SCALAR);
    if (text) {
      values.push_back(span(*text));
    } else if (auto* flag = std::get_if<bool>(&value)) {
      values.push_back(&scalars.emplace_back(XLA_FFI_Scalar{XLA_FFI_DataType_PRED, flag}));
    } else {
      auto* number = &std::get<int64_t>(value);
      values.push_back(&scalars.emplace_back(XLA_FFI_Scalar{XLA_FFI_DataType_S64, number}));
    }
  }
  Buffers args(operands), rets(results);
  std::vector arg_types(operands.size(), XLA_FFI_ArgType_BUFFER);
  std::vector ret_types(results.size(), XLA_FFI_RetType_BUFFER);

  static const XLA_FFI_Api api = MakeApi();
  XLA_FFI_ExecutionContext context{ordinal, stream};
  XLA_FFI_CallFrame frame{
      XLA_FFI_CallFrame_STRUCT_SIZE,
      nullptr,
      &api,
      &context,
      XLA_FFI_ExecutionStage_EXECUTE,
      {XLA_FFI_Args_STRUCT_SIZE, nullptr, args.size(), arg_types.data(), args.pointers.data()},
      {XLA_FFI_Rets_STRUCT_SIZE, nullptr, rets.size(), ret_types.data(), rets.pointers.data()},
      {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, static_cast<int64_t>(names.size()), types.data(),
       names.data(), values.data()},
      nullptr};
  const std::unique_ptr<XLA_FFI_Error> error(handler(&frame));
  code = error ? error->code : XLA_FFI_Error_Code_OK;
  if (!error) return "";
  CHECK(!error->message.empty() && IsUtf8(error->message));
  return error->message;
}

Plugin::Plugin(int32_t device, bool own_context) : device_(device), own_context_(own_context) {
  aclInit(nullptr);
  CHECK_EQ(own_context ? aclrtCreateContext(&context_, device) : aclrtSetDevice(device), 0);
  context_ = CurrentContext();
  CHECK_EQ(aclrtCreateStream(&stream_), 0);
}

Plugin::~Plugin() {
  Wait();
  CHECK_EQ(aclrtDestroyStream(stream_), 0);
  for (void* data : memory_) CHECK_EQ(aclrtFree(data), 0);
  if (!own_context_) return;
  Release();
  CHECK_EQ(aclrtDestroyContext(context_), 0);
}

void Plugin::Place(CustomCall& call) {
  CHECK_EQ(aclrtSetCurrentContext(context_), 0);
  call.ordinal = device_;
  call.stream = stream_;
  for (auto* arrays : {&call.operands, &call.results}) {
    for (Array& array : *arrays) {
      if (array.device || array.bytes.empty()) continue;
      CHECK_EQ(aclrtMalloc(&array.device, array.bytes.size(), ACL_MEM_MALLOC_HUGE_FIRST), 0);
      CHECK_EQ(jax_aclnn_emulator_write(array.device, array.bytes.data(), array.bytes.size()), 0);
      memory_.push_back(array.device);
    }
  }
}

void Plugin::Wait() {
  CHECK_EQ(aclrtSetCurrentContext(context_), 0);
  CHECK_EQ(aclrtSynchronizeStream(stream_), 0);
}

CustomCall SumOfSquares() {
  return {"aclnnMseLoss",
          "self:tensor=in0 target:tensor=in1 reduction:i64=2 out:tensor=out0",
          {Array::F32({2, 2}, {1, 2, 3, 4}), Array::F32({2, 2})},
          {Array::F32({})}};
}

CustomCall Copy(const Floats& values, uint64_t workspace) {
  const Dims dims = {static_cast<int64_t>(values.size())};
  return {"aclnnCopyForTest",
          "self:tensor=in0 workspace:u64=" + std::to_string(workspace) + " out:tensor=out0",
          {Array::F32(dims, values)},
          {Array::F32(dims)}};
}

aclrtContext CurrentContext() {
  aclrtContext context = nullptr;
  aclrtGetCurrentContext(&context);
  return context;
}

// The table of well-formed byte sequences in the Unicode standard.
bool IsUtf8(const std::string& text) {
  for (size_t i = 0; i < text.size();) {
    const unsigned char lead = text[i++];
    if (lead < 0x80) continue;
    if (lead < 0xC2 || lead > 0xF4) return false;
    unsigned char low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned char high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    for (int rest = 1 + (lead >= 0xE0) + (lead >= 0xF0); rest > 0; --rest) {
      const unsigned char next = text[i++];  // The terminator fails the test below.
      if (next < low || next > high) return false;
      low = 0x80, high = 0xBF;
    }
  }
  return true;
}

void CheckNothingIsLeft() {
  Release();
  jax_aclnn_emulator_check_leaks();
  CHECK_EQ(std::string(jax_aclnn_emulator_violations()), "[]");
}
