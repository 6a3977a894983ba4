#include "tests/check.h"

#include <cstdio>
#include <cstdlib>
#include <map>

namespace {

std::map<std::string, void (*)()>& Tests() {
  static std::map<std::string, void (*)()> tests;
  return tests;
}

}  // namespace

bool RegisterTest(const char* name, void (*test)()) { return Tests().emplace(name, test).second; }

void Fail(const char* file, int line, const std::string& message) {
  std::fprintf(stderr, "%s:%d: %s\n", file, line, message.c_str());
  std::_Exit(1);
}

void CheckContains(const std::string& text, std::initializer_list<std::string_view> parts,
                   const char* file, int line) {
  for (const std::string_view part : parts) {
    if (text.find(part) == text.npos)
      Fail(file, line, "no '" + std::string(part) + "' in: " + text);
  }
}

int main(int argc, char** argv) {
  if (argc != 2 || !Tests().count(argv[1])) {
    std::fprintf(stderr, "Name one of these tests:\n");
    for (const auto& test : Tests()) std::fprintf(stderr, "  %s\n", test.first.c_str());
    return 2;
  }
  Tests()[argv[1]]();
  CheckNothingIsLeft();
}
