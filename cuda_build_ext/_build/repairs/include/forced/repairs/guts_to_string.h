// It gave std::to_string's text where that takes the value, and otherwise what a stream prints.
#pragma once
#include <sstream>
#include <string>

namespace cuda_build_ext_guts {
template <class T>
auto text(const T& value, int) -> decltype(std::to_string(value)) {
  return std::to_string(value);
}
template <class T>
std::string text(const T& value, long) {
  std::ostringstream stream;
  stream << value;
  return stream.str();
}
}  // namespace cuda_build_ext_guts

namespace c10::guts {
template <class T>
std::string to_string(T value) {
  return ::cuda_build_ext_guts::text(value, 0);
}
}  // namespace c10::guts
