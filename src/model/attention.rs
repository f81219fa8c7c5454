//! QK-clip: which rows belong to which head, and the factor that a head's logit gives them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use crate::error::require;
use crate::{Error, Result};

/// After each update, shrinks the query and key rows of heads whose logits are too large.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QkClip {
    /// The largest logit that is left alone.
    pub threshold: f64,
    /// The layers, in the order in which their logits are given.
    pub layers: Vec<Attention>,
}

/// One attention layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attention {
    /// The query heads' rows.
    pub query: Rows,
    /// The key heads' rows; for latent attention, those of the key and value up-projection.
    pub key: Rows,
    /// How those rows belong to heads.
    pub heads: Heads,
}

/// Where a projection's rows start. `"name".into()` starts at row 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rows {
    /// The tensor's name.
    pub tensor: String,
    /// The first row in the whole tensor, which is above 0 only in a fused weight.
    pub first_row: usize,
}

impl From<&str> for Rows {
    fn from(tensor: &str) -> Self {
        Self { tensor: tensor.into(), first_row: 0 }
    }
}

/// How rows belong to heads.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Heads {
    /// Multi-head or grouped-query attention: consecutive query heads share a key head.
    Grouped {
        /// The number of query heads.
        query_heads: usize,
        /// The number of key heads, which divides it.
        key_heads: usize,
        /// Rows of each head.
        rows: usize,
    },
    /// Latent attention. A head's query rows are plain then rotary; its key rows plain then value.
    Latent {
        /// The number of heads.
        heads: usize,
        /// Non-rotary rows of a head, in both weights.
        plain_rows: usize,
        /// Rotary rows of a head, in the query weight.
        rotary_rows: usize,
        /// Value rows of a head, in the key weight.
        value_rows: usize,
    },
    /// Any other pairing. Logit i belongs to the ith head of each list that is so long. A head takes
    /// the largest of its logits, and one that is not listed is left alone.
    Listed {
        /// Heads of the query weight.
        query: Vec<usize>,
        /// Heads of the key weight.
        key: Vec<usize>,
        /// Rows of each head.
        rows: usize,
    },
}

impl Heads {
    /// How many logits the layer has.
    pub(crate) fn query_heads(&self) -> usize {
        match self {
            Self::Grouped { query_heads: heads, .. } | Self::Latent { heads, .. } => *heads,
            Self::Listed { query, key, .. } => query.len().max(key.len()),
        }
    }

    /// The rows that the heads take in the query weight and in the key weight.
    fn extent(&self) -> [usize; 2] {
        match *self {
            Self::Listed { ref query, ref key, rows } => [query, key].map(|heads| {
                heads.iter().max().unwrap_or(&0).saturating_add(1).saturating_mul(rows)
            }),
            Self::Grouped { query_heads, key_heads, rows } => {
                [query_heads, key_heads].map(|heads| heads.saturating_mul(rows))
            }
            Self::Latent { heads, plain_rows, rotary_rows, value_rows } => {
                [rotary_rows, value_rows]
                    .map(|other_rows| heads.saturating_mul(plain_rows.saturating_add(other_rows)))
            }
        }
    }
}

/// Rows of one tensor that share a clip factor.
#[derive(Clone, Debug)]
pub(crate) struct HeadRows {
    pub tensor: usize,
    pub rows: Range<usize>,
    pub layer: usize,
    /// The query heads whose largest logit gives the factor.
    pub heads: Vec<usize>,
    /// The rows take all of the factor, not its square root.
    pub rotary: bool,
}

impl HeadRows {
    /// The first head of the first layer.
    pub fn first(tensor: usize, rows: Range<usize>) -> Self {
        Self { tensor, rows, layer: 0, heads: vec![0], rotary: false }
    }

    pub fn factor(&self, logits: &[&[f32]], threshold: f64) -> f32 {
        let logits = self.heads.iter().map(|&head| logits[self.layer][head]);
        qk_clip_factor(logits, threshold, self.rotary)
    }
}

/// From the largest of these logits. Unless it `is_whole`, it is the square root.
pub(crate) fn qk_clip_factor(
    logits: impl Iterator<Item = f32>,
    threshold: f64,
    is_whole: bool,
) -> f32 {
    let gamma = threshold / logits.fold(threshold, |largest, logit| largest.max(logit.into()));
    (if is_whole { gamma } else { gamma.sqrt() }) as f32
}

impl QkClip {
    /// Clips these layers at a threshold of 100.
    pub fn new(layers: Vec<Attention>) -> Self {
        Self { threshold: 100.0, layers }
    }

    /// What building an optimizer checks of the layers, for a binding that builds later.
    #[doc(hidden)]
    pub fn check(&self, shapes: &[(String, Vec<usize>)]) -> Result<()> {
        let all = shapes.iter().enumerate().rev();
        let by_name: HashMap<_, _> =
            all.map(|(at, (name, shape))| (&**name, (at, &**shape))).collect();
        self.head_rows(|name| by_name.get(name).copied()).map(drop)
    }

    /// Every run of rows with a factor of its own. `find` gives a tensor's index and whole shape.
    pub(crate) fn head_rows<'a>(
        &self,
        find: impl Fn(&str) -> Option<(usize, &'a [usize])>,
    ) -> Result<Vec<HeadRows>> {
        let threshold = self.threshold;
        require("clip threshold", threshold, threshold > 0.0 && threshold.is_finite(), "above 0")?;
        let mut all = Vec::new();
        let mut claimed: HashMap<usize, Vec<Range<usize>>> = HashMap::new();
        for (layer, Attention { query, key, heads }) in self.layers.iter().enumerate() {
            let mut locate = |rows: &Rows, count: usize, is_unused: bool| {
                let refuse =
                    |reason: String| Error::tensor(&rows.tensor, format!("QK-clip {reason}"));
                let (tensor, shape) = find(&rows.tensor)
                    .ok_or_else(|| refuse("names it, but the optimizer does not have it".into()))?;
                let (start, end) = (rows.first_row, rows.first_row.saturating_add(count));
                if count == 0 || shape.first().is_none_or(|&present| present < end) {
                    return Err(refuse(format!("needs rows {start} to {end} of shape {shape:?}")));
                }
                if is_unused {
                    return Ok((tensor, start));
                }
                let claimed = claimed.entry(tensor).or_default();
                if claimed.iter().any(|other| other.start < end && start < other.end) {
                    return Err(refuse(format!("is given some of rows {start} to {end} twice")));
                }
                claimed.push(start..end);
                Ok((tensor, start))
            };
            let [query_rows, key_rows] = heads.extent();
            // An empty list claims no rows, so a bias that has no partner can be both tensors.
            let unused = match heads {
                Heads::Listed { query, key, .. } => [query.is_empty(), key.is_empty()],
                _ => [false; 2],
            };
            let query = locate(query, query_rows, unused[0])?;
            let key = locate(key, key_rows, unused[1])?;
            let mut add =
                |(tensor, first): (usize, usize), start: usize, count: usize, heads, rotary| {
                    let rows = first + start..first + start + count;
                    all.push(HeadRows { tensor, rows, layer, heads, rotary });
                };
            match *heads {
                Heads::Grouped { query_heads, key_heads, rows } => {
                    let wanted = format!("a divisor of the {query_heads} query heads");
                    require("key heads", key_heads, query_heads % key_heads == 0, &wanted)?;
                    let sharing = query_heads / key_heads;
                    for head in 0..query_heads {
                        add(query, head * rows, rows, vec![head], false);
                    }
                    for head in 0..key_heads {
                        let sharers = (head * sharing..(head + 1) * sharing).collect();
                        add(key, head * rows, rows, sharers, false);
                    }
                }
                Heads::Listed { query: ref query_heads, key: ref key_heads, rows } => {
                    for (place, heads) in [(query, query_heads), (key, key_heads)] {
                        let mut logits: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
                        for (logit, &head) in heads.iter().enumerate() {
                            logits.entry(head).or_default().push(logit);
                        }
                        for (head, logits) in logits {
                            add(place, head * rows, rows, logits, false);
                        }
                    }
                }
                Heads::Latent { heads, plain_rows, rotary_rows, value_rows } => {
                    for head in 0..heads {
                        let start = head * (plain_rows + rotary_rows);
                        add(query, start, plain_rows, vec![head], false);
                        add(query, start + plain_rows, rotary_rows, vec![head], true);
                        add(key, head * (plain_rows + value_rows), plain_rows, vec![head], false);
                    }
                }
            }
        }
        Ok(all)
    }
}
