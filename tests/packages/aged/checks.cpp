#include <c10/util/Exception.h>
#include <c10/util/Logging.h>

extern "C" int value() {
  int caught = 0;
  AT_CHECK(true, "never");
  CHECK_EQ(1, 1);
  try {
    AT_CHECK(false, "got ", 3);
  } catch (const c10::Error& error) {
    caught += error.msg() == "got 3";
  }
  try {
    AT_INDEX_ERROR("too far");
  } catch (const c10::IndexError&) {
    ++caught;
  }
  return 5 + caught;
}
