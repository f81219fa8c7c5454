//! One user's hold on a gathered weight, before and after it has waited for it.

use std::sync::Arc;

use super::storage::Storage;
use crate::device::driver::Event;
use crate::{DType, Device, Error, Result, Tensor};

/// A gather that has been started. Dropping it counts as this user's release.
#[must_use = "dropping it releases the weight unused"]
pub struct Pending {
    pub(super) name: Arc<str>,
    pub(super) whole: Tensor,
    pub(super) storage: Arc<Storage>,
    pub(super) ready: Option<Arc<Event>>,
}

impl Pending {
    /// Makes later work on this device's stream wait for the weight. The host does not wait.
    pub fn wait(self, device: &Device) -> Result<Gathered> {
        if !device.reaches(self.whole.memory()) {
            let reason = format!("it is gathered as {:?}, which {device} cannot use", self.whole);
            return Err(Error::tensor(&self.name, reason));
        }
        device.wait_for(self.ready.as_deref())?;
        Ok(Gathered { pending: self, device: device.clone() })
    }
}

/// A whole weight, row-major, for work on the stream that waited for it.
///
/// It gives out no view that could outlive it, so it cannot be used once it is released:
///
/// ```compile_fail,E0382
/// fn read_late(weight: orthostep::gather::Gathered) {
///     weight.release();
///     weight.to_f32();
/// }
/// ```
pub struct Gathered {
    pending: Pending,
    device: Device,
}

impl Gathered {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.pending.whole.dtype()
    }

    /// The shape of the whole weight, without padding.
    pub fn shape(&self) -> &[usize] {
        self.pending.whole.shape()
    }

    /// The address of the first element. Kernels that are queued before the release may read it.
    pub fn address(&self) -> u64 {
        self.pending.whole.address()
    }

    /// Queues a copy to a row-major tensor of the same type and shape.
    pub fn copy_to(&self, target: &Tensor) -> Result<()> {
        let whole = &self.pending.whole;
        let alike = (target.dtype(), target.shape(), target.strides())
            == (self.dtype(), self.shape(), None);
        if !alike || !self.device.reaches(target.memory()) {
            let reason = format!("it is {whole:?}, and cannot be copied to {target:?}");
            return Err(Error::tensor(&self.pending.name, reason));
        }
        let (memory, start) = (target.memory(), target.byte_range().start);
        let copy = || self.device.copy(memory, start, whole.memory(), whole.byte_range());
        self.device.borrow([memory], copy)
    }

    /// The values, widened exactly, once the work queued on the stream is done.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        let whole = &self.pending.whole;
        Ok(self.dtype().to_values(&self.device.read(whole.memory(), whole.byte_range())?))
    }

    /// Ends this use, as dropping it does. After the last user's release the storage can go to another
    /// gather, which then waits for the work that every user had queued. The host does not wait.
    pub fn release(self) {}
}

impl Drop for Gathered {
    fn drop(&mut self) {
        // On an error the stream has been waited for instead.
        self.pending.storage.used_by(&self.device).ok();
    }
}
