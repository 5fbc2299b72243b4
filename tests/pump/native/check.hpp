#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

namespace aiogpu::testing {

// Printed with a failed check, so that it can be run again.
inline std::string context;

[[noreturn]] inline void report(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "%s:%d: %s: failed: %s\n", file, line, context.c_str(), condition);
  std::_Exit(1);
}

}  // namespace aiogpu::testing

#define CHECK(...) \
  ((__VA_ARGS__) ? void() : ::aiogpu::testing::report(#__VA_ARGS__, __FILE__, __LINE__))
