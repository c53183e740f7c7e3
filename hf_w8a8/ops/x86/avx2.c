#define KERNELS avx2
#define INSTRUCTIONS "avx2,fma"
#define LANES 8
#define HAS_VNNI 0
#include "kernels.h"
