#define KERNELS avx512_vnni
#define INSTRUCTIONS "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma"
#define LANES 16
#define HAS_VNNI 1
#include "kernels.h"
