//! The H100 SXM that forecasts and time floors assume.

use super::workloads::Shape;
use crate::inspect::DeviceInfo;

pub const MULTIPROCESSORS: usize = 132;
pub(crate) const CARD: DeviceInfo =
    DeviceInfo { capability: (9, 0), multiprocessors: MULTIPROCESSORS };
/// What the driver reports for the 80GB card.
pub const MEMORY_GIB: f64 = 79.18;
/// The memory's bandwidth.
pub const BYTES_A_SECOND: f64 = 3.02e12;
/// The f16 rate when it is sustained for seconds.
const FLOPS_A_SECOND: f64 = 658e12;

/// A lower bound on the time to orthogonalise these batches: the larger of the arithmetic of five
/// Gram steps, and the memory traffic.
pub fn floor_ms(batches: &[Shape], bytes_an_element: f64) -> f64 {
    let (mut flops, mut elements) = (0.0, 0.0);
    for [count, rows, columns] in batches.iter().map(|batch| batch.map(|size| size as f64)) {
        let (short, long) = (rows.min(columns), rows.max(columns));
        flops += count * short * short * (6.0 * long + 14.0 * short);
        elements += count * rows * columns;
    }
    1e3 * (flops / FLOPS_A_SECOND).max(elements * bytes_an_element / BYTES_A_SECOND)
}
