// From all ranks' ballots to the verdict, the step counts, and the numbers that the step reads.
#include "decision.cuh"

// Of one word over the ranks, rounded once. The sums of its halves are exact in f64.
DEVICE double add_ranks(const Decision& step, u32 word) {
  u64 high = 0, low = 0;
  for (u32 rank = 0; rank < step.ranks; rank++) {
    const u64 own = step.ballots[rank].squares[word];
    high += own >> 32, low += u32(own);
  }
  return double(high) * 0x1p32 + double(low);
}

DEVICE double root_of(const double* sums) {
  if (sums[NANS] != 0.0) return __longlong_as_double(0x7ff8000000000000);
  if (sums[INFINITIES] != 0.0) return __longlong_as_double(0x7ff0000000000000);
  int highest = PLACES - 1;
  while (highest >= int(KEPT) && sums[highest] == 0.0) highest--;
  double sum = 0.0;
  for (int place = highest; place > highest - int(KEPT); place--)
    sum += ldexp(sums[place], LOWEST_EXPONENT + int(DIGIT_BITS) * place);
  return sqrt(sum);
}

// 1 - beta^count, by squaring from the highest bit, as the host does.
DEVICE double bias(double beta, u64 count) {
  double power = 1.0;
  for (int bit = 63 - __clzll(count); bit >= 0; bit--)
    power = count >> bit & 1 ? power * power * beta : power * power;
  return 1.0 - power;
}

DEVICE void take_step(const Decision& step, u32 tensor, double norm) {
  const TensorRates own = step.tensors[tensor];
  StepScalars& scalars = step.scalars[tensor];
  StepOptions& options = step.options[tensor];
  const u64 count = ++step.steps[tensor];
  const double lr = own.rate_index == NO_INDEX ? own.rates.lr : step.rates[own.rate_index];

  scalars.lr = lr / bias(own.rates.beta1, count);
  scalars.decay = float(1.0 - lr * own.rates.weight_decay);
  if (own.rates.correction_word != NO_INDEX)
    scalars.rule[own.rates.correction_word] = __float_as_uint(float(sqrt(bias(own.rates.beta2, count))));
  options.rounding_key = mix(own.rounding_base ^ count);
  if (own.max_grad_norm != 0.0) options.gradient_factor = float(fmin(own.max_grad_norm / (norm + 1e-6), 1.0));
}

DEVICE float qk_clip_factor(const Decision& step, ClipRule rule) {
  double largest = step.clip_threshold;
  for (u32 i = rule.first; i < rule.first + rule.count; i++)
    largest = fmax(largest, double(step.logits[step.clip_logits[i]]));
  const double gamma = step.clip_threshold / largest;
  return float(rule.is_whole ? gamma : sqrt(gamma));
}

extern "C" __global__ void verdict(const Decision step) {
  __shared__ u32 first_bad, fault;
  __shared__ double sums[SQUARE_SUM_WORDS];
  if (threadIdx.x == 0) first_bad = NO_BAD_TENSOR, fault = NO_FAULT;
  __syncthreads();
  EACH_OF(rank, step.ranks) {
    const Ballot& ballot = step.ballots[rank];
    atomicMin(&first_bad, ballot.verdict);
    atomicMax(&fault, max(ballot.fault, ballot.digest == step.ballots[0].digest ? NO_FAULT : DISAGREEMENT));
  }
  EACH_OF(word, SQUARE_SUM_WORDS) sums[word] = add_ranks(step, word);
  __syncthreads();

  const double norm = root_of(sums);
  const bool is_taken = first_bad == NO_BAD_TENSOR && fault == NO_FAULT;
  if (threadIdx.x == 0) {
    *step.status = {float(norm), first_bad, step.status->skipped_steps + (first_bad != NO_BAD_TENSOR)};
    if (fault != NO_FAULT) *step.fault = fault;
  }
  EACH_OF(tensor, step.tensor_count) {
    if (is_taken && step.tensors[tensor].has_gradient) {
      take_step(step, tensor, norm);
    } else {
      step.options[tensor].gradient_factor = -1.0f;
    }
  }
  EACH_OF(i, step.clip_count)
  step.clip_factors[i] = is_taken ? qk_clip_factor(step, step.clip_rules[i]) : 1.0f;
}
