// A test is a function, run by name in a process of its own. A failed check ends the process.
#pragma once

#include <initializer_list>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

bool RegisterTest(const char* name, void (*test)());
// Ends each test: releases the runtime's resources, and demands no leak and no breach of protocol.
void CheckNothingIsLeft();
[[noreturn]] void Fail(const char* file, int line, const std::string& message);

#define TEST(name)                                                \
  static void name();                                             \
  static const bool name##Registered = RegisterTest(#name, name); \
  static void name()

template <typename T>
std::ostream& operator<<(std::ostream& out, const std::vector<T>& values) {
  for (const T& value : values) out << value << ' ';
  return out;
}

template <typename Actual, typename Expected>
void CheckEqual(const Actual& actual, const Expected& expected, const char* text, const char* file,
                int line) {
  if (actual == expected) return;
  std::ostringstream message;
  message << text << "\n  is:       " << actual << "\n  expected: " << expected;
  Fail(file, line, message.str());
}

void CheckContains(const std::string& text, std::initializer_list<std::string_view> parts,
                   const char* file, int line);

#define CHECK(condition) ((condition) ? void() : Fail(__FILE__, __LINE__, #condition))
#define CHECK_EQ(actual, ...) CheckEqual(actual, __VA_ARGS__, #actual, __FILE__, __LINE__)
#define CHECK_CONTAINS(text, ...) CheckContains(text, {__VA_ARGS__}, __FILE__, __LINE__)
