struct Bins {
  uint32_t count;
};
std::array<int, 3> sizes = {1, 2, 4};

extern "C" int value() { return std::accumulate(sizes.begin(), sizes.end(), Bins{0}.count); }
