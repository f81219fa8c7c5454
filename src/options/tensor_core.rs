//! The generations of tensor cores whose rounding is known.

use orthostep_oracle::tensor_core as oracle;

use super::named;

named! {
    /// Whose rounding products follow. See [`Device::with_tensor_core`](crate::Device::with_tensor_core).
    "tensor core", enum TensorCore {
        /// Hopper and Blackwell: H100, H200, B200.
        Hopper = "hopper",
        /// Ampere and Ada: A100, L40S.
        Ampere = "ampere",
    }
}

impl TensorCore {
    /// The oracle's model of it.
    pub(crate) fn model(self) -> oracle::TensorCore {
        match self {
            Self::Hopper => oracle::TensorCore::Hopper,
            Self::Ampere => oracle::TensorCore::Ampere,
        }
    }
}
