// The usual case of `quantize_rows`, `norm_quantize` and `activate_quantize`, in half the instructions of Triton's kernels.
//
// A block stays on its multiprocessor with the weights in its registers, and loads each row while it rounds the last.

struct Rows {
  const Input* x;
  char* codes;
  float* scales;
  Input* floats;
  i64 count;
};

extern "C" __global__ __launch_bounds__(32 * WARPS, RESIDENT) void quantize_rows(
    const __grid_constant__ Rows rows, const __grid_constant__ Rounding rounding) {
  extern __shared__ __align__(128) char memory[];
  RowRounder<Input, WARPS, RUNS, NORM, HAS_OFFSETS, HAS_DIVISOR> rounder{rounding};
  const int width = rounding.width, padded_width = ceil_div(width, 64) * 64;
  // See `steady_weights`.
  rounding.weights_are_steady ? let_next_kernel_start() : wait_for_previous_kernel();
  rounder.fetch_weights();
  wait_for_previous_kernel();
  let_next_kernel_start();
  rounder.fetch_row(rows.x + (i64)blockIdx.x * width);
  rounder.invert_divisors();

#pragma unroll 1
  for (i64 row = blockIdx.x, turn = 0; row < rows.count; row += gridDim.x, turn ^= 1) {
    Room& room = ((Room*)memory)[turn];  // a slow warp may still read the other
    rounder.take_row();
    if (row + gridDim.x < rows.count) rounder.fetch_row(rows.x + (row + gridDim.x) * width);
    rounder.template compute<ACTIVATION>(room);
    if (KEEPS_FLOATS) rounder.store(rows.floats + row * width);
    if (ROUNDS) {
      const float scale = rounder.round(rows.codes + row * padded_width, padded_width, room);
      if (threadIdx.x == 0) rows.scales[row] = scale;
    }
  }
}
