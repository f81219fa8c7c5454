// Completes a rank's ballot with what only the device knows: rates, logits and the sum of squares.
#include "decision.cuh"

extern "C" __global__ void ballot(const Decision step) {
  const float infinity = __uint_as_float(0x7f800000);
  Ballot& own = step.ballots[0];
  if (step.squares) EACH_OF(word, SQUARE_SUM_WORDS) own.squares[word] = step.squares[word];

  EACH_OF(tensor, step.tensor_count) {
    const u64 index = step.tensors[tensor].rate_index;
    if (index == NO_INDEX) continue;
    const double rate = step.rates[index];
    atomicXor(&own.digest, mix(mix(tensor) ^ __double_as_longlong(rate)));
    if (!(rate >= 0.0 && float(rate) < infinity)) own.fault = BAD_RATE;
  }

  EACH_OF(logit, step.logit_count) {
    if (!(step.logits[logit] < infinity)) atomicMin(&own.verdict, step.logit_tensors[logit]);
  }
}
