//! `orthostep._native`: the library, in terms of tensors, numbers and tuples. `orthostep/_native.pyi` has its
//! types. It is private to the package, which vouches for every address that it passes.

mod device;
mod dlpack;
mod engine;
mod entries;
mod error;
mod model;
mod options;
mod orthogonalizer;
mod prefetch;
mod signals;
mod transport;
mod views;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::device::{Device, StateBuffer, order_streams};
    #[pymodule_export]
    use super::engine::{Engine, refuse, step};
    #[pymodule_export]
    use super::entries::{Addresses, hold_the_same};
    #[pymodule_export]
    use super::model::{Decision, block, check_clip, check_route, lay_out, route, world_size};
    #[pymodule_export]
    use super::options::{check_options, iteration, preset};
    #[pymodule_export]
    use super::orthogonalizer::{Orthogonalizer, try_kernels};
    #[pymodule_export]
    use super::signals::{set_signal_handlers, signal_handlers};
    #[pymodule_export]
    use super::transport::{ExchangeBuffer, Transport};
    #[pymodule_export]
    use super::views::Views;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
