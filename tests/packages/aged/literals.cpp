#include <math.h>

float lerp(float a, float b, float t) { return a + b + t; }

extern "C" int value() {
  const char* text = u8"7";
  return lerp(text[0], -48.0f, 0.0f);
}
