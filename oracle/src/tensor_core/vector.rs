//! [`super::portable`] in vector instructions, written once for every width.

/// Defines `accumulate` for a processor with these features. The module that calls it supplies
/// `Floats` and `Words`, its two vector types, and each operation that is used below.
macro_rules! vector_kernel {
    ($features:literal) => {
        /// The values in one vector, and the vectors in one row of a tile.
        const WIDTH: usize = size_of::<Floats>() / size_of::<f32>();
        const VECTORS: usize = LANES / WIDTH;

        /// [`super::TensorCore::block`] for each row of `a` against each lane of `b`.
        #[target_feature(enable = $features)]
        pub(super) fn accumulate<const PRODUCTS: usize, const KEPT_BITS: i32>(
            a: &Block<ROWS>,
            b: &Block<LANES>,
            sums: &mut [Lanes],
        ) {
            for turn in 0..DEPTH / PRODUCTS {
                let (a, b) = (a.turn::<PRODUCTS>(turn), b.turn::<PRODUCTS>(turn));
                for (row, sums) in sums.iter_mut().enumerate().take(ROWS) {
                    let mut c: [Floats; VECTORS] = must_cast(*sums);
                    for (vector, c) in c.iter_mut().enumerate() {
                        let mut least = splat_words(i32::from_le_bytes([WIDEST_GAP; GAPS_A_WORD]));
                        for (a, &b) in a.gaps.iter().zip(b.gaps) {
                            let b = must_cast::<_, [Words; VECTORS]>(b)[vector];
                            let gaps = saturating_add_bytes(splat_words(a[row] as i32), b);
                            least = min_bytes(least, gaps);
                        }
                        let (scale, unit) = scale_and_unit(least, *c, KEPT_BITS);

                        let mut units = splat_words(0);
                        for (a, &b) in a.values.iter().zip(b.values) {
                            let b = must_cast::<_, [Floats; VECTORS]>(b)[vector];
                            let product = multiply(splat_floats(a[row]), b);
                            units = add(units, truncate(multiply(product, scale)));
                        }
                        *c = multiply(add_toward_zero(units, truncate(multiply(*c, scale))), unit);
                    }
                    *sums = must_cast(c);
                }
            }
        }

        /// The factor that turns a term into units, and the unit, from the least gap of the
        /// products in each byte of a word, and from `c`.
        #[target_feature(enable = $features)]
        #[inline]
        fn scale_and_unit(least: Words, c: Floats, kept_bits: i32) -> (Floats, Floats) {
            // The shifts bring in zeros, so only the lowest byte is left.
            let least = min_bytes(least, shift_right::<16>(least));
            let least = min_bytes(least, shift_right::<8>(least));
            // From here on, numbers are where an f32 has its exponent, which is biased by 127.
            let field = |number: i32| splat_words(number << 23);
            let of_c = subtract(field(2 * TOP + 127), and(must_cast(c), field(0xff)));
            let gap = min_unsigned(shift_left::<23>(least), of_c);
            let scale = add(gap, field(kept_bits + 127 - 2 * TOP));
            (must_cast(scale), must_cast(subtract(field(2 * 127), scale)))
        }
    };
}

pub(super) use vector_kernel;
