//! Reproducible random numbers, in integer arithmetic so that every platform gives the same ones.

const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's output for a counter (Steele, Lea and Flood, 2014).
pub(crate) fn mix(counter: u64) -> u64 {
    let z = counter.wrapping_add(1).wrapping_mul(GOLDEN);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// The same with Doug Lea's mixer, whose shifts of 32 take a GPU half the instructions.
pub(crate) fn mix_lea(counter: u64) -> u64 {
    let round = |z: u64| (z ^ (z >> 32)).wrapping_mul(0xdaba_0b6e_b093_22e3);
    let z = round(round(counter.wrapping_add(1).wrapping_mul(GOLDEN)));
    z ^ (z >> 32)
}
