#if __GNUC__ >= 11 || __clang_major__ >= 12
#define KERNELS avx_vnni
#define INSTRUCTIONS "avx2,fma,avxvnni"
#define LANES 8
#define HAS_VNNI 1
#include "kernels.h"
#else
#include "operands.h"
const Kernels avx_vnni = {0};
#endif
