// How ranks decide on a step without their hosts. src/op/decision.rs says what each field is.
//
// Each rank fills in a ballot after its guard, and sends it to all others. From the same ballots each then
// works out the same verdict, and the numbers that the step's kernels read.
#pragma once
#include "options.cuh"
#include "square_sum.cuh"

constexpr u32 NO_BAD_TENSOR = ~0u;
constexpr u64 NO_INDEX = ~0ull;
enum Fault : u32 { NO_FAULT, DISAGREEMENT, BAD_RATE };

struct Ballot {
  u32 verdict, fault;
  u64 digest, squares[SQUARE_SUM_WORDS];
};
ASSERT_LAYOUT(Ballot);

struct Status {
  float grad_norm;
  u32 verdict;
  u64 skipped_steps;
};
ASSERT_LAYOUT(Status);

struct Rates {
  double lr, weight_decay, beta1, beta2;
  u64 correction_word;
};
ASSERT_LAYOUT(Rates);

struct TensorRates {
  Rates rates;
  u64 rate_index;
  double max_grad_norm;
  u64 rounding_base, has_gradient;
};
ASSERT_LAYOUT(TensorRates);

struct ClipRule {
  u32 first, count, is_whole;
};
ASSERT_LAYOUT(ClipRule);

struct Decision {
  Ballot* ballots;
  Status* status;
  u32* fault;
  u64* steps;
  const TensorRates* tensors;
  StepScalars* scalars;
  StepOptions* options;
  const double* rates;
  const u64* squares;
  const float* logits;
  const u32* logit_tensors;
  const ClipRule* clip_rules;
  const u32* clip_logits;
  float* clip_factors;
  double clip_threshold;
  u32 ranks, tensor_count, logit_count, clip_count;
};
ASSERT_LAYOUT(Decision);

// Both kernels have one thread block, whose threads share out each list.
#define EACH_OF(i, count) for (u32 i = threadIdx.x; i < (count); i += blockDim.x)

// SplitMix64's output for a counter.
DEVICE u64 mix(u64 counter) {
  u64 z = (counter + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}
