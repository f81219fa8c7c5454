//! Tensors as names and shapes: which are matrices, and which rows belong to attention heads.

mod attention;
mod kind;
mod name;
mod route;
mod routing;
mod split;

pub use attention::{Attention, Heads, QkClip, Rows};
pub(crate) use attention::{HeadRows, qk_clip_factor};
pub use kind::{Kind, Reason};
pub use route::Route;
pub(crate) use route::{Matrices, Matrix};
pub use routing::Routing;
pub(crate) use routing::matches;
pub(crate) use routing::parts;
pub use split::Split;
pub(crate) use split::{Cut, Piece};

use crate::{Error, Result};

/// The most axes that a tensor may have.
pub(crate) const MAX_AXES: usize = 8;
/// The most tensors that an optimizer may have.
pub(crate) const MAX_TENSORS: usize = 1 << 20;
/// The most elements that a tensor may have.
const MAX_ELEMENTS: usize = 1 << 40;

/// The number of elements, once the shape is known to be within the limits.
pub(crate) fn checked_len(name: &str, shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_AXES {
        return Err(Error::tensor(name, format!("shape {shape:?} has more than {MAX_AXES} axes")));
    }
    // Empty axes count as 1, so that no product of some of the axes overflows later.
    match shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size.max(1))) {
        Some(0..=MAX_ELEMENTS) => Ok(shape.iter().product()),
        _ => Err(Error::tensor(name, format!("shape {shape:?} has more than 2^40 elements"))),
    }
}
