// Uses a header of torch's that is small enough to compile in seconds.
#include <c10/util/Half.h>

extern "C" int value() { return static_cast<int>(c10::Half(2.5f) * 2.0f); }
