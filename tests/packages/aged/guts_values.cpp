#include <c10/util/C++17.h>

#include <ostream>

#include "report.h"

enum Plain { one = 1 };
struct Printed {};
std::ostream& operator<<(std::ostream& stream, Printed) { return stream << "printed"; }

#define TEXT(...) lines += #__VA_ARGS__ " = " + c10::guts::to_string(__VA_ARGS__) + "\n"

void evaluate() {
  TEXT(-3), TEXT(0.1f), TEXT(1e20), TEXT('a'), TEXT(true), TEXT(one), TEXT("text"), TEXT(Printed());
  TEXT(reinterpret_cast<Printed*>(0x1000));
  SHOW(c10::guts::conjunction<std::true_type, std::false_type>::value);
  SHOW(c10::guts::disjunction<std::true_type, std::false_type>::value);
  SHOW(c10::guts::negation<c10::guts::bool_constant<true>>::value);
  SHOW(std::is_void<c10::guts::void_t<int>>::value);
  SHOW(c10::guts::apply([](int a, int b) { return a - b; }, std::make_tuple(9, 2)));
  SHOW(c10::guts::invoke(&std::string::size, std::string("seven")));
}
