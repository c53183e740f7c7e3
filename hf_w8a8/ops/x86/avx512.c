#define KERNELS avx512
#define INSTRUCTIONS "avx512f,avx512bw,avx512dq,avx512vl,fma"
#define LANES 16
#define HAS_VNNI 0
#include "kernels.h"
