//! All that the lab and the command may see of the engine's inside. They take nothing else that is
//! not public, so this is the list of what a change to the engine can break there.

pub(crate) use crate::backend::cuda::cache;
pub(crate) use crate::backend::cuda::lowering::{Lowered, Lowering, device_info};
pub(crate) use crate::backend::cuda::nvrtc::{self, Nvrtc};
pub(crate) use crate::backend::*;
pub use crate::checkpoint::disk::{DiskCall, intercept_disk};
pub(crate) use crate::checkpoint::folder::{PendingSave, cannot_write};
pub(crate) use crate::checkpoint::manifest::{Manifest, SavedTensor};
pub(crate) use crate::checkpoint::tensor_file::stored_as;
pub use crate::checkpoint::tensor_file::{TensorFile, dtype_of};
pub(crate) use crate::checkpoint::{LocalTensor, Ranks, save};
pub(crate) use crate::device::host::resident_bytes;
pub(crate) use crate::device::trace::{Trace, Traced};
pub(crate) use crate::device::{Library, LibrarySpec, driver, host};
pub(crate) use crate::error::{HOST, require};
pub(crate) use crate::layout::MAX_RANKS;
pub(crate) use crate::memory::Store;
pub(crate) use crate::model::{Cut, HeadRows, MAX_TENSORS, checked_len, matches, parts};
pub(crate) use crate::op::*;
pub use crate::plan::Queue;
pub(crate) use crate::plan::{Op, Plan, Request, Schedule, TensorSpec, check, plan_orthogonalize};
pub(crate) use crate::product::hopper::{ResidentShape, TileShape};
pub(crate) use crate::product::{Choice, DeviceInfo, Tuned, Tuning};
pub(crate) use crate::random::mix;
pub(crate) use crate::rule::{extent_of, state_layout};
pub(crate) use crate::text::{read_json, read_text};
pub(crate) use crate::transport::{Mailbox, ProcessGroup};
pub(crate) use crate::util::{digest, lock};
