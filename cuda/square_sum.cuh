// The words that hold a sum of squares, as the sum of the digits at each place. See grad_norm.cu.
#pragma once
#include "common.cuh"

constexpr u32 DIGIT_BITS = 22, KEPT = 4, PLACES = 27;
constexpr int LOWEST_EXPONENT = -320;  // Of the lowest place's unit.
// The sums are followed by two words that are not zero if there was an infinity, or a NaN.
constexpr u32 INFINITIES = PLACES, NANS = PLACES + 1, SQUARE_SUM_WORDS = PLACES + 2;
