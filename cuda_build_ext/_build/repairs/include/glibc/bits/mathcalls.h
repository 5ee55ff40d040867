// Newer releases of glibc declare functions that CUDA has long had, with another exception
// specification. They get other names here, so that CUDA's own are used, as with an older glibc.
//
// math.h reads this header once for each type, so it has no guard. The macros take arguments, as
// glibc also pastes the bare names into those of its other macros.
#define rsqrt(...) glibcs_rsqrt(__VA_ARGS__)
#define rsqrtf(...) glibcs_rsqrtf(__VA_ARGS__)
#if __CUDACC_VER_MAJOR__ < 13  // from then on, CUDA expects glibc's
#define cospi(...) glibcs_cospi(__VA_ARGS__)
#define cospif(...) glibcs_cospif(__VA_ARGS__)
#define sinpi(...) glibcs_sinpi(__VA_ARGS__)
#define sinpif(...) glibcs_sinpif(__VA_ARGS__)
#endif

#include_next <bits/mathcalls.h>

#undef rsqrt
#undef rsqrtf
#undef cospi
#undef cospif
#undef sinpi
#undef sinpif
