extern "C" int value() { return 1; }
