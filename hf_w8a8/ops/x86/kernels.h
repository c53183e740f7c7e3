/* The kernels for one set of INSTRUCTIONS, whose vectors have LANES of 32 bits. Each set's file includes this one. */
#include "operands.h"
#include "vectors.h"

#include "attention.h"
#include "product.h"
#include "quantize.h"

const Kernels KERNELS = {quantize_rows, matmul, attend};
