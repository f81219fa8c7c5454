// Writes its own parameter to device memory. Unlike a copy from the host, that never makes the host wait,
// and a CUDA graph keeps the bytes.
#include "common.cuh"

struct Upload {
  u64* target;
  u64 count, words[508];
};
ASSERT_LAYOUT(Upload);

extern "C" __global__ void upload(const __grid_constant__ Upload given) {
  for (u32 i = threadIdx.x; i < given.count; i += blockDim.x) given.target[i] = given.words[i];
}
