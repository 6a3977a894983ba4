// From the `arguments` attribute to what a C function receives.
#include <tuple>

#include "cann/c_call.h"
#include "tests/harness.h"
#include "tests/test_kernels.h"

namespace {

using jax_aclnn::CCall;

std::string Received(CustomCall call) {
  CHECK_EQ(call.RunFromHost(), "");
  return ReceivedByTestKernel();
}

CustomCall DescribeCall(const std::string& self, const std::string& value, Array operand) {
  return {"aclnnDescribeForTest",
          "self:tensor=" + self + " value:scalar=" + value + " out:tensor=out0",
          {std::move(operand)},
          {Array::F32({})}};
}

template <typename... Types>
std::tuple<Types...> last_arguments;

template <typename... Types>
int Record(Types... values) {
  last_arguments<Types...> = {values...};
  return -static_cast<int>(sizeof...(Types));
}

template <typename... Types>
void CheckCall(const std::tuple<Types...>& arguments) {
  CCall call;
  std::apply([&](auto... values) { (call.Add(values), ...); }, arguments);
  CHECK_EQ(call.Invoke(reinterpret_cast<void*>(&Record<Types...>)),
           -static_cast<int>(sizeof...(Types)));
  CHECK(last_arguments<Types...> == arguments);
}

// Every value differs from those of other seeds, and uses its type's high bits.
auto Mixed(int seed) {
  static const char text[16] = {};
  return std::tuple(static_cast<int8_t>(-100 + seed), -1.1f * seed, INT32_MIN + seed, seed % 2 == 0,
                    1e300 / seed, INT64_MIN + seed, text + seed);
}

template <typename T, size_t... I>
auto Counting(std::index_sequence<I...>) {
  return std::tuple(static_cast<T>(I + 1.5)...);
}

}  // namespace

TEST(CCallFillsBothKindsOfRegisterAndThenTheStack) {
  CheckCall(Mixed(1));
  CheckCall(std::tuple_cat(Mixed(1), Mixed(2)));
  CheckCall(std::tuple_cat(Mixed(1), Mixed(2), Mixed(3), Mixed(4), Mixed(5), Mixed(6), Mixed(7)));
}

TEST(CCallSpillsOneKindWhileTheOtherHasRegistersLeft) {
  constexpr auto eleven = std::make_index_sequence<11>();
  CheckCall(std::tuple_cat(Counting<float>(eleven), Counting<int8_t>(eleven)));
  CheckCall(std::tuple_cat(Counting<int32_t>(eleven), Counting<double>(eleven), Mixed(1)));
}

TEST(EveryParameterTypeArrives) {
  const std::string arguments =
      "a:tensor=in0 b:tensors=in1+in0 c:scalar=f32:0.5 d:scalars=i64:-7+bool:1+f64:-1e-05+in1 "
      "e:ints=3+-9223372036854775808 f:bools=1+0+1 g:i8=-128 h:i32=-2147483648 "
      "i:i64=9223372036854775807 j:u64=18446744073709551615 k:bool=1 l:dtype=27 m:f32=0.1 "
      "n:f64=1e20 o:str=a%20b%2b%25 out:tensor=out0";
  CHECK_EQ(Received({"aclnnEveryTypeForTest",
                     arguments,
                     {Array::F32({2, 3}), Array::F32({}, {2.5})},
                     {Array::F32({})}}),
           "dtype0x2x3 (dtype0,dtype0x2x3) dtype0:0.5 "
           "(dtype9:-7,dtype12:1,dtype11:-1.0000000000000001e-05,dtype0:2.5) "
           "(3,-9223372036854775808) (1,0,1) -128 -2147483648 9223372036854775807 "
           "18446744073709551615 1 27 0.10000000149011612 1e+20 <a b+%>");
}

TEST(EmptyAndNullValuesArrive) {
  const auto call = [](const std::string& pointers, const std::string& text) {
    return CustomCall("aclnnEveryTypeForTest",
                      pointers + " g:i8=0 h:i32=0 i:i64=0 j:u64=0 k:bool=0 l:dtype=-1 m:f32=-inf " +
                          "n:f64=nan o:str=" + text + " out:tensor=out0",
                      {Array::F32({0, 3})}, {Array::F32({})});
  };
  const std::string empty =
      "a:tensor=in0 b:tensors=in0 c:scalar=f32:1e-45 d:scalars=f64:inf e:ints= f:bools=";
  CHECK_EQ(Received(call(empty, "")),
           "dtype0x0x3 (dtype0x0x3) dtype0:1.4012984643248171e-45 (dtype11:inf) () () "
           "0 0 0 0 0 -1 -inf nan <>");
  CHECK_CONTAINS(Received(call(empty, "%6Eull")), "<null>");
  CHECK_EQ(Received(call("a:tensor=null b:tensors=null c:scalar=null d:scalars=null e:ints=null "
                         "f:bools=null",
                         "null")),
           "1 1 1 1 1 1");
}

TEST(TheMostParametersArriveAndOneMoreIsRefused) {
  std::string arguments, expected;
  for (int i = 1; i <= 10; ++i) {
    const std::string n = std::to_string(i);
    for (const auto& [type, value] : {std::pair<std::string, std::string>{"i8", "-" + n},
                                      {"f32", n + ".25"},
                                      {"i32", "-" + n + "00000"},
                                      {"f64", "-" + n + ".5"},
                                      {"bool", i % 3 ? "1" : "0"},
                                      {"i64", n + "000000000000"}}) {
      arguments += "p:" + type + '=' + value + ' ';
      expected += value + ' ';
    }
  }
  CustomCall call("aclnnWideForTest", arguments + "text:str=end out:tensor=out0", {},
                  {Array::F32({})});
  CHECK_EQ(Received(call), expected + "end");
  call.SetArguments("p:i8=0 " + call.Text("arguments"));
  CHECK_CONTAINS(call.RunFromHost(), "63 arguments", "62");
}

TEST(EveryDtypeArrivesWithItsSize) {
  const std::tuple<XLA_FFI_DataType, aclDataType, size_t> dtypes[] = {
      {XLA_FFI_DataType_PRED, ACL_BOOL, 1},       {XLA_FFI_DataType_S8, ACL_INT8, 1},
      {XLA_FFI_DataType_U8, ACL_UINT8, 1},        {XLA_FFI_DataType_S16, ACL_INT16, 2},
      {XLA_FFI_DataType_U16, ACL_UINT16, 2},      {XLA_FFI_DataType_S32, ACL_INT32, 4},
      {XLA_FFI_DataType_U32, ACL_UINT32, 4},      {XLA_FFI_DataType_S64, ACL_INT64, 8},
      {XLA_FFI_DataType_U64, ACL_UINT64, 8},      {XLA_FFI_DataType_F16, ACL_FLOAT16, 2},
      {XLA_FFI_DataType_BF16, ACL_BF16, 2},       {XLA_FFI_DataType_F32, ACL_FLOAT, 4},
      {XLA_FFI_DataType_F64, ACL_DOUBLE, 8},      {XLA_FFI_DataType_C64, ACL_COMPLEX64, 8},
      {XLA_FFI_DataType_C128, ACL_COMPLEX128, 16}};
  for (const auto& [xla, acl, size] : dtypes) {
    CHECK_EQ(Received(DescribeCall("in0", "null", Array(xla, {1024}, 1024 * size))),
             "dtype" + std::to_string(acl) + "x1024");
    CHECK_EQ(Live("device_bytes"), static_cast<int64_t>(1024 * size + 512));
    Release();
  }
  CHECK_CONTAINS(DescribeCall("in0", "null", Array(XLA_FFI_DataType_F8E5M2, {1}, 1)).RunFromHost(),
                 "operand 0 has a dtype that cannot be passed", "bfloat16");
}

TEST(AScalarBufferIsReadOnTheHostInItsOwnDtype) {
  Array half(XLA_FFI_DataType_F16, {2}, 4);
  half.bytes = {0x00, 0xC1, 0x00, 0x3C};  // -2.5, 1
  CHECK_EQ(Received(DescribeCall("null", "in0", half)), "null dtype1:-2.5");
  CHECK_EQ(Calls("aclrtMemcpy"), 1);  // The result's.
  CHECK_CONTAINS(DescribeCall("null", "in0", Array::F32({0})).RunFromHost(), "axis of size 0");
}

TEST(ViewsReshape) {
  const auto view = [](Dims dims, const std::string& text) {
    return DescribeCall("in0" + text, "null", Array::F32(dims));
  };
  CHECK_EQ(Received(view({2, 3, 4, 1}, "(0;3)")), "dtype0x24");
  CHECK_EQ(Received(view({2, 3, 4, 1}, "(0;2,1,0,0)")), "dtype0x6x4x1x1");
  CHECK_EQ(Received(view({2, 3, 4, 1}, "(2;1)")), "dtype0x4");
  CHECK_EQ(Received(view({4, 4, 1}, "(2;)")), "dtype0");
  CHECK_EQ(Received(view({}, "(0;0)")), "dtype0x1");
  CHECK_EQ(Received(view({2, 0, 3}, "(1;2)")), "dtype0x0");
  CHECK_CONTAINS(view({2, 3}, "(0;1)").RunFromHost(), "does not fit shape [2,3]");
  CHECK_CONTAINS(view({2, 3}, "(1;2)").RunFromHost(), "does not fit shape [2,3]");
  CHECK_CONTAINS(view({2, 3}, "(3;)").RunFromHost(), "does not fit shape [2,3]");
  CHECK_CONTAINS(view({0, 3}, "(1;1)").RunFromHost(), "axis of size 0");
  CHECK_CONTAINS(view({1LL << 40, 1LL << 40, 0}, "(0;2,1)").RunFromHost(), "overflows");
}

TEST(OnlyTheViewedBytesAreCopiedAndOnlyOnce) {
  Array operand = Array::F32({2}, {3, 4});
  operand.dims = {1 << 28, 2};  // All but the first row is missing, so reading it would crash.
  CustomCall call("aclnnMseLoss",
                  "self:tensor=in0(1;1) target:tensor=in0(1;1,0) r:i64=0 out:tensor=out0(0;1,2)",
                  {operand}, {Array::F32({2, 1, 2})});
  CHECK_EQ(call.RunFromHost(), "");
  CHECK_EQ(call.results[0].floats(), Floats{0, 1, 1, 0});
  CHECK_EQ(Calls("aclrtMemcpy"), 2);
}
