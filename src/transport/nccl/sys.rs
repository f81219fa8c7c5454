//! A thin layer over NCCL. It is opened here, because cudarc never tries `libnccl.so.2`, the only
//! name in PyTorch's wheels, and hides the calls that bound a wait.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::device::driver::Gpu;
use crate::device::{Library, LibrarySpec, c_functions};
use crate::{Error, Result};

pub(super) type Status = c_int;
pub(super) const SUCCESS: Status = 0;
const IN_PROGRESS: Status = 7;
pub(super) const UINT8: c_int = 1;
const UNDEFINED: c_int = c_int::MIN;
/// The first version whose configuration has every field of [`Config`].
const OLDEST_VERSION: c_int = 2_18_00;

pub(super) type Handle = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as of [`OLDEST_VERSION`]. Later versions read it by its size.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cluster_size: c_int,
    min_blocks: c_int,
    max_blocks: c_int,
    network: *const c_char,
    split_share: c_int,
    /// Padding in that version. Some later ones read it as the traffic class.
    traffic_class: c_int,
}

impl Config {
    pub fn nonblocking(max_blocks: usize) -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: OLDEST_VERSION as c_uint,
            blocking: 0,
            // The default is 4 blocks on neighbouring multiprocessors. Those that the products leave
            // free can be anywhere.
            cluster_size: 1,
            min_blocks: UNDEFINED,
            max_blocks: max_blocks as c_int,
            network: std::ptr::null(),
            split_share: UNDEFINED,
            traffic_class: UNDEFINED,
        }
    }
}

c_functions! {
    pub(super) struct Functions {
        ncclGetVersion(*mut c_int) -> Status;
        ncclGetErrorString(Status) -> *const c_char;
        ncclGetUniqueId(*mut UniqueId) -> Status;
        ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> Status;
        ncclCommGetAsyncError(Handle, *mut Status) -> Status;
        ncclCommDestroy(Handle) -> Status;
        ncclCommAbort(Handle) -> Status;
        ncclGroupStart() -> Status;
        ncclGroupEnd() -> Status;
        ncclSend(*const c_void, usize, c_int, c_int, Handle, *mut c_void) -> Status;
        ncclRecv(*mut c_void, usize, c_int, c_int, Handle, *mut c_void) -> Status;
    }
}

c_functions! {
    pub(super) struct Allocation {
        ncclMemAlloc(*mut Handle, usize) -> Status;
        ncclMemFree(Handle) -> Status;
    }
}

// There are no windows here, since sends and receives never look one up.
c_functions! {
    pub(super) struct Registry {
        ncclCommRegister(Handle, Handle, usize, *mut Handle) -> Status;
        ncclCommDeregister(Handle, Handle) -> Status;
        ncclCommRevoke(Handle, c_int) -> Status;
    }
}

pub(super) struct Api {
    pub functions: Functions,
    /// Older libraries lack these.
    pub allocation: Option<Allocation>,
    pub registry: Option<Registry>,
    pub path: PathBuf,
    pub version: String,
}

impl Api {
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Self::open).as_ref().map_err(Clone::clone)
    }

    fn open() -> Result<Self> {
        let remedy = "run `pip install nvidia-nccl-cu13` (PyTorch brings it)";
        let files = &["libnccl.so.2", "libnccl.so"];
        let (component, variable, companion) = ("NCCL", "ORTHOSTEP_NCCL", None);
        let library =
            Library::find(&LibrarySpec { component, variable, files, companion, remedy })?;
        let functions = Functions::bind(&library)?;
        let mut code = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { (functions.ncclGetVersion)(&mut code) };
        let version = format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
        if code < OLDEST_VERSION {
            return Err(Error::missing("NCCL 2.18 or later", format!("found {version}; {remedy}")));
        }
        let (allocation, registry) =
            (Allocation::bind(&library).ok(), Registry::bind(&library).ok());
        Ok(Self { functions, allocation, registry, path: library.path, version })
    }

    pub(super) fn checked(&self, call: &str, status: Status) -> Result<()> {
        if status == SUCCESS || status == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: NCCL gives a static string for any status.
        let text = unsafe { CStr::from_ptr((self.functions.ncclGetErrorString)(status)) };
        Err(Error::driver(call, text.to_string_lossy()))
    }

    pub fn too_old_to_register(&self) -> Error {
        Error::missing("NCCL 2.28.9 or later", format!("found {}", self.version))
    }

    pub fn unique_id(&self, gpu: &Gpu) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the pointer is to a live id.
        let make = |id| unsafe { (self.functions.ncclGetUniqueId)(id) };
        gpu.enter(|| self.checked("ncclGetUniqueId", make(&raw mut id)))?;
        Ok(id)
    }
}

pub(super) fn needs_cuda() -> Error {
    Error::option("transport", "NCCL needs the cuda backend")
}
