//! QK-clip: shrinks the query and key rows of heads whose attention logits grew too large.

use ndarray::ArrayD;

use crate::Weight;

/// How the rows of one layer's query and key weights belong to heads.
#[derive(Clone, Debug)]
pub enum Heads {
    /// Consecutive query heads share a key head.
    Grouped {
        /// The number of key heads.
        key_heads: usize,
        /// Rows of each head.
        rows: usize,
    },
    /// Latent attention. A head's query rows are plain then rotary; its key rows plain then value.
    Latent {
        /// Non-rotary rows of a head, in both weights.
        plain_rows: usize,
        /// Rotary rows of a head, in the query weight.
        rotary_rows: usize,
        /// Value rows of a head, in the key weight.
        value_rows: usize,
    },
    /// Logit i belongs to the ith head of each list.
    Listed {
        /// Query heads.
        query: Vec<usize>,
        /// Key heads.
        key: Vec<usize>,
        /// Rows of each head.
        rows: usize,
    },
}

/// The factor of every query row and of every key row, given each query head's largest logit.
///
/// # Panics
/// If the query heads cannot be shared equally among the key heads.
pub fn qk_clip(heads: Heads, logits: &[f32], threshold: f64) -> (Vec<f32>, Vec<f32>) {
    let gamma = |&logit: &f32| threshold / f64::from(logit).max(threshold);
    let gammas: Vec<f64> = logits.iter().map(gamma).collect();
    let rows_of = |count: usize, factor: f64| std::iter::repeat_n(factor as f32, count);
    let (mut query, mut key) = (Vec::new(), Vec::new());
    match heads {
        Heads::Grouped { key_heads, rows } => {
            assert!(gammas.len().is_multiple_of(key_heads), "key heads must divide query heads");
            for sharing in gammas.chunks(gammas.len() / key_heads) {
                query.extend(sharing.iter().flat_map(|gamma| rows_of(rows, gamma.sqrt())));
                key.extend(rows_of(rows, sharing.iter().copied().fold(1.0, f64::min).sqrt()));
            }
        }
        Heads::Latent { plain_rows, rotary_rows, value_rows } => {
            for gamma in gammas {
                query.extend(rows_of(plain_rows, gamma.sqrt()).chain(rows_of(rotary_rows, gamma)));
                key.extend(rows_of(plain_rows, gamma.sqrt()).chain(rows_of(value_rows, 1.0)));
            }
        }
        Heads::Listed { query: query_heads, key: key_heads, rows } => {
            for (factors, heads) in [(&mut query, query_heads), (&mut key, key_heads)] {
                let mut least = vec![1.0f64; heads.iter().max().map_or(0, |last| last + 1)];
                for (&head, &gamma) in heads.iter().zip(&gammas) {
                    least[head] = least[head].min(gamma);
                }
                factors.extend(least.iter().flat_map(|gamma| rows_of(rows, gamma.sqrt())));
            }
        }
    }
    (query, key)
}

impl Weight {
    /// Multiplies the rows from `first_row` on by `factors`, in the master copy too.
    pub fn scale_rows(&mut self, first_row: usize, factors: &[f32]) {
        let factors = ArrayD::from_shape_fn(self.values.raw_dim(), |index| {
            index[0].checked_sub(first_row).and_then(|row| factors.get(row)).map_or(1.0, |&f| f)
        });
        self.change(&factors, |w, factor| w * factor);
    }
}
