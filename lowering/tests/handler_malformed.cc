// Attributes as a damaged exported program would bring them: an error, and never a crash.
#include <random>

#include "tests/harness.h"

namespace {

constexpr int kTrials = 5000;

CustomCall Sample() {
  return {"aclnnEveryTypeForTest",
          "a:tensor=in0(1;1,0) b:tensors=in1+in0(0;2) c:scalar=in1 d:scalars=i64:-7+bool:1+f32:inf "
          "e:ints=3+-4 f:bools=1+0 g:i8=-128 h:i32=7 i:i64=1 j:u64=2 k:bool=1 l:dtype=27 m:f32=0.1 "
          "n:f64=1e-05 o:str=a%20b out:tensor=out0(0;1)",
          {Array::F32({2, 3}), Array::F32({})},
          {Array::F32({1, 1})}};
}

// Differs from `text`.
std::string Damaged(const std::string& text, std::mt19937& random) {
  static const std::vector<std::string> fragments = {" ",
                                                     ":",
                                                     "=",
                                                     "+",
                                                     "(",
                                                     ")",
                                                     ";",
                                                     ",",
                                                     "%",
                                                     "-",
                                                     "0",
                                                     "1",
                                                     "2",
                                                     "e",
                                                     "null",
                                                     "in",
                                                     "out",
                                                     "99999999999999999999",
                                                     "18446744073709551615",
                                                     "\xe4\xb8\xad",
                                                     "\xed\xa0\x80",
                                                     "\xf0\x9f"};
  std::string damaged = text;
  while (damaged == text || random() % 2) {
    const size_t at = random() % (damaged.size() + 1);
    const size_t length = random() % 4;
    switch (random() % 5) {
      case 0:
        damaged.replace(at, length, 1, static_cast<char>(random()));
        break;
      case 1:
        damaged.erase(at, random() % 8 ? length : damaged.npos);
        break;
      case 2:
        damaged.insert(at, text.substr(random() % (text.size() + 1), 5 * length));
        break;
      default:
        damaged.replace(at, length, fragments[random() % fragments.size()]);
    }
  }
  return damaged;
}

void CheckMalformed(CustomCall& call, const std::string& reason = "") {
  for (XLA_FFI_Handler* handler : {JaxAclnnHostCall, JaxAclnnStreamCall}) {
    CHECK_CONTAINS(call.Run(handler), "the custom call is malformed", reason, "export it again");
    CHECK_EQ(call.code, XLA_FFI_Error_Code_INVALID_ARGUMENT);
  }
  CHECK_EQ(Calls(nullptr), 0);
}

}  // namespace

TEST(MissingMistypedAndUnknownAttributesAreNamed) {
  for (const auto& [name, value] : Sample().attributes) {
    CustomCall call = Sample();
    call.attributes[name] =
        value.index() == 0 ? decltype(value)(true) : decltype(value)(int64_t{1});
    CheckMalformed(call, '"' + name + "\" has the wrong type");
    call.attributes.erase(name);
    CheckMalformed(call, '"' + name + "\" is missing");
  }
  CustomCall call = Sample();
  call.attributes["device"] = int64_t{-2};
  CheckMalformed(call, "device is -2");
  call.attributes["extra\xc0\x80\xe4\xb8\xad"] = true;
  CheckMalformed(call, "\"extra\\xc0\\x80\xe4\xb8\xad\" is unknown");
  call.attributes["version"] = int64_t{2};
  CheckMalformed(call, "format version 2");
}

TEST(EachRuleOfTheGrammarIsEnforced) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "expected ':'"},
      {"x:i64", "expected '='"},
      {":i64=1", "not a parameter's name"},
      {"x:i16=1", "not a parameter type"},
      {"x:i8=128", "fits its type"},
      {"x:i32=2147483648", "fits its type"},
      {"x:dtype=-2147483649", "fits its type"},
      {"x:i64=9223372036854775808", "fits its type"},
      {"x:i64=null", "fits its type"},
      {"x:u64=-1", "fits its type"},
      {"x:ints=1+", "fits its type"},
      {"x:bool=2", "not 0 or 1"},
      {"x:bools=1++0", "not 0 or 1"},
      {"x:f32=", "not a number"},
      {"x:f32=1,5", "not a number"},
      {"x:f64=0x10", "not a number"},
      {"x:f64=1e", "not a number"},
      {"x:str=%4", "two hexadecimal digits"},
      {"x:str=%", "two hexadecimal digits"},
      {"x:str=%00", "zero byte"},
      {"x:scalar=i8:1", "not a scalar type"},
      {"x:scalar=out0", "cannot be a scalar"},
      {"x:tensors=", "no members"},
      {"x:tensors=in0+null", "not a buffer"},
      {"x:tensor=in2", "no in2 among the call's 2 operands"},
      {"x:tensor=out1", "no out1 among the call's 1 results"},
      {"x:tensor=in0(0;2", "expected ')'"},
      {"x:tensor=in0(0;2)x", "follows the view"},
      {"x:tensor=out0(1;1)", "cannot skip"},
      {"x:tensor=out0", "out0 is named 2 times"},
  };
  CustomCall call = Sample();
  for (const auto& [entry, reason] : cases) {
    call.SetArguments(entry + std::string(" out:tensor=out0"));
    CheckMalformed(call, reason);
  }
  call.SetArguments("x:tensor=in0");
  CheckMalformed(call, "out0 is named 0 times");
  call.SetArguments("");
  CheckMalformed(call, "no arguments");
}

TEST(DamageNeverReachesCann) {
  std::mt19937 random(1);
  const char* const names[] = {"arguments", "arguments", "kernel", "library"};
  for (int trial = 0; trial < kTrials; ++trial) {
    CustomCall call = Sample();
    std::string& text = call.Text(names[trial % 4]);
    text = Damaged(text, random);
    CheckMalformed(call);
  }
  for (int bit = 0; bit < 63; ++bit) {
    CustomCall call = Sample();
    std::get<int64_t>(call.attributes["checksum"]) ^= int64_t{1} << bit;
    CheckMalformed(call, "checksum");
  }
}

// With a true checksum the types may be anything, so there must be no kernel to call with them.
TEST(TheParserSurvivesAnyText) {
  std::mt19937 random(2);
  int parsed = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    CustomCall call = Sample();
    call.Text("kernel") = "aclnnNoSuchKernel";
    call.Text("chips") = Damaged("A3 950", random);
    call.SetArguments(Damaged(call.Text("arguments"), random));
    const std::string message = call.RunFromHost();
    const bool malformed = call.code == XLA_FFI_Error_Code_INVALID_ARGUMENT;
    CHECK_CONTAINS(message, malformed ? "is malformed" : "the kernel is not in");
    parsed += !malformed;
  }
  CHECK(parsed > kTrials / 50 && parsed < kTrials / 2);
}

// The types stay true and only one value is damaged, so whatever parses is safe to launch.
TEST(DamagedValuesAreRefusedOrRunWithinTheProtocol) {
  std::mt19937 random(3);
  int ran = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    CustomCall call = Sample();
    std::string arguments = call.Text("arguments");
    const size_t start = arguments.find('=', random() % arguments.rfind('=')) + 1;
    const size_t length = arguments.find(' ', start) - start;
    const std::string value = Damaged(arguments.substr(start, length), random);
    if (value == "null" || value.find(' ') != value.npos) continue;
    call.SetArguments(arguments.replace(start, length, value));
    const std::string message = call.RunFromHost();
    if (!message.empty()) {
      CHECK_CONTAINS(message, "is malformed");
      continue;
    }
    CHECK_EQ(call.results[0].floats(), Floats{1});
    ++ran;
  }
  CHECK(ran > kTrials / 50);
}
