#if defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define KERNELS amx
#define INSTRUCTIONS "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,amx-tile,amx-int8,fma"
#define LANES 16
#define HAS_VNNI 1
#define HAS_AMX 1
#include "kernels.h"
#else
#include "operands.h"
const Kernels amx = {0};
#endif
