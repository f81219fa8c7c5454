// Types and roundings that every kernel shares. Kernels are compiled with no system headers and
// with --fmad=false, so each operation written here is one rounding.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

// A loop that is unrolled, so that the arrays that it indexes stay in registers.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < int(count); i++)

// A struct that Rust writes is followed by ASSERT_LAYOUT(Name). The host defines LAYOUT_OF_Name from
// the Rust struct of that name, so a kernel that would misread its arguments does not compile.
#define ASSERT_LAYOUT(Name) LAYOUT_OF_##Name
#define OFFSET_OF(Name, field) __INTADDR__(&((Name*)0)->field)  // NVRTC has no offsetof.
#define ASSERT_SIZE(Name, bytes) static_assert(sizeof(Name) == bytes, #Name " has another size in Rust")
#define ASSERT_FIELD(Name, field, offset, bytes, is_float)                          \
  static_assert(OFFSET_OF(Name, field) == offset && sizeof(Name::field) == bytes && \
                    IS_FLOAT<decltype(Name::field)> == is_float,                    \
                #Name "::" #field " has another place or type in Rust")

template <class T>
constexpr bool IS_FLOAT = false;
template <>
constexpr bool IS_FLOAT<float> = true;
template <>
constexpr bool IS_FLOAT<double> = true;

enum Type : u32 { F32, BF16, F16 };

DEVICE float widen(Type type, u16 bits) {
  if (type == BF16) return __uint_as_float(u32(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two 16-bit values in one word, the first in its low half.
DEVICE float2 widen_pair(Type type, u32 pair) { return {widen(type, pair), widen(type, pair >> 16)}; }

// Rounds to nearest, ties to even.
DEVICE u32 narrow_pair(Type type, float first, float second) {
  u32 pair;
  if (type == BF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

DEVICE u16 narrow(Type type, float value) { return narrow_pair(type, value, 0.0f); }

DEVICE float round_to(Type type, float value) { return widen(type, narrow(type, value)); }

// From Hopper on, a kernel starts while the one before it is still finishing. Every kernel calls
// this before it touches memory that another may use, and so lets the next one start in turn.
DEVICE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The shuffle tells the compiler that the whole warp has one value, and so takes one branch.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// Waits for this many threads that give the same number.
DEVICE void sync_group(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number + 1), "r"(threads) : "memory");
}

// Whoever loads the new value also sees what this thread wrote before, and what it had waited for.
DEVICE void add_to_counter(u32* counter, u32 amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

DEVICE u32 load_counter(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Four 8 by 8 matrices of 16-bit values, from shared memory to the tensor cores' register layout.
// Lanes 8i to 8i + 7 give the addresses of matrix i's rows.
template <bool TRANSPOSE>
DEVICE void load_matrices(u32* pairs, u32 address) {
  if (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  }
}

// Of the 8 by 8 values that a warp holds as one pair a lane.
DEVICE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}
