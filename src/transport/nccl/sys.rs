//! A thin layer over NCCL. It is opened here, because cudarc never tries `libnccl.so.2`, the only
//! name in PyTorch's wheels, and hides the calls that bound a wait.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::device::driver::{Gpu, Stream};
use crate::device::{Library, LibrarySpec, c_functions};
use crate::transport::Exchange;
use crate::{Error, Result};

pub(super) type Status = c_int;
const SUCCESS: Status = 0;
const IN_PROGRESS: Status = 7;
const UINT8: c_int = 1;
const UNDEFINED: c_int = c_int::MIN;
/// The first version whose configuration has every field of [`Config`].
const OLDEST_VERSION: c_int = 2_18_00;

pub(super) type Handle = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as of [`OLDEST_VERSION`]. Later versions read it by its size.
#[repr(C)]
struct Config {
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

c_functions! {
    struct Functions {
        ncclGetVersion(*mut c_int) -> Status;
        ncclGetErrorString(Status) -> *const c_char;
        ncclGetUniqueId(*mut UniqueId) -> Status;
        ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> Status;
        ncclCommGetAsyncError(Handle, *mut Status) -> Status;
        ncclCommFinalize(Handle) -> Status;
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

c_functions! {
    pub(super) struct Plain {
        ncclCommRegister(Handle, Handle, usize, *mut Handle) -> Status;
        ncclCommDeregister(Handle, Handle) -> Status;
    }
}

c_functions! {
    pub(super) struct Windows {
        ncclCommWindowRegister(Handle, Handle, usize, *mut Handle, c_int) -> Status;
        ncclCommWindowDeregister(Handle, Handle) -> Status;
    }
}

pub(super) struct Api {
    functions: Functions,
    /// Older libraries lack these.
    pub allocation: Option<Allocation>,
    pub plain: Option<Plain>,
    pub windows: Option<Windows>,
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
        let (allocation, plain) = (Allocation::bind(&library).ok(), Plain::bind(&library).ok());
        let windows = Windows::bind(&library).ok();
        Ok(Self { functions, allocation, plain, windows, path: library.path, version })
    }

    pub(super) fn checked(&self, call: &str, status: Status) -> Result<()> {
        if status == SUCCESS || status == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: NCCL gives a static string for any status.
        let text = unsafe { CStr::from_ptr((self.functions.ncclGetErrorString)(status)) };
        Err(Error::driver(call, text.to_string_lossy()))
    }

    pub fn unique_id(&self, gpu: &Gpu) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the pointer is to a live id.
        let make = |id| unsafe { (self.functions.ncclGetUniqueId)(id) };
        gpu.enter(|| self.checked("ncclGetUniqueId", make(&raw mut id)))?;
        Ok(id)
    }
}

/// A communicator none of whose calls block. After each, poll [`Self::is_ready`]. Dropping it aborts
/// it, which also ends its kernels.
pub(super) struct Communicator {
    pub api: &'static Api,
    pub gpu: &'static Gpu,
    pub handle: usize,
}

impl Communicator {
    pub fn start(
        gpu: &'static Gpu,
        id: UniqueId,
        rank: usize,
        world_size: usize,
        max_blocks: usize,
    ) -> Result<Self> {
        let api = Api::get()?;
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: OLDEST_VERSION as c_uint,
            blocking: 0,
            cluster_size: UNDEFINED,
            min_blocks: UNDEFINED,
            max_blocks: max_blocks as c_int,
            network: std::ptr::null(),
            split_share: UNDEFINED,
            traffic_class: UNDEFINED,
        };
        let (mut handle, start) = (std::ptr::null_mut(), api.functions.ncclCommInitRankConfig);
        let (rank, world_size) = (rank as c_int, world_size as c_int);
        // SAFETY: the pointers are to live values, which NCCL is done with when it returns.
        let start = || Ok(unsafe { start(&mut handle, world_size, id, rank, &mut config) });
        let status = gpu.enter(start)?;
        api.checked("ncclCommInitRankConfig", status)?;
        Ok(Self { api, gpu, handle: handle as usize })
    }

    /// Whether the last call has finished. A failure of any earlier one shows here too.
    pub fn is_ready(&self) -> Result<bool> {
        let mut status = SUCCESS;
        // SAFETY: the communicator is alive, and the pointer is to a live integer.
        let asked = unsafe {
            (self.api.functions.ncclCommGetAsyncError)(self.handle as Handle, &mut status)
        };
        self.api.checked("ncclCommGetAsyncError", asked)?;
        self.api.checked("NCCL", status).map(|()| status == SUCCESS)
    }

    /// The work is on the stream once the communicator is ready again.
    pub fn exchange(&mut self, exchanges: &[Exchange], stream: &Stream) -> Result<()> {
        let (api, nccl) = (self.api, &self.api.functions);
        let (handle, stream) = (self.handle as Handle, stream.raw().cast());
        let messages = |exchange: &Exchange| {
            for send in exchange.sends {
                let (from, peer) = (exchange.memory.address_of(&send.bytes)?, send.peer as c_int);
                // SAFETY: the bytes are within the memory, which is freed only when the GPU is idle.
                api.checked("ncclSend", unsafe {
                    (nccl.ncclSend)(from as _, send.bytes.len(), UINT8, peer, handle, stream)
                })?;
            }
            for receive in exchange.receives {
                let (to, peer) =
                    (exchange.memory.address_of(&receive.bytes)?, receive.peer as c_int);
                // SAFETY: as above.
                api.checked("ncclRecv", unsafe {
                    (nccl.ncclRecv)(to as _, receive.bytes.len(), UINT8, peer, handle, stream)
                })?;
            }
            Ok(())
        };
        self.gpu.enter(|| {
            // SAFETY: the group is ended below on this thread, whatever happens in it.
            api.checked("ncclGroupStart", unsafe { (nccl.ncclGroupStart)() })?;
            let queued = exchanges.iter().try_for_each(messages);
            // SAFETY: this ends the group started above.
            queued.and(api.checked("ncclGroupEnd", unsafe { (nccl.ncclGroupEnd)() }))
        })
    }

    /// Starts to wait for the work on its streams, and tells its proxy thread to stop when that is idle.
    pub fn finalize(&mut self) -> Result<()> {
        // SAFETY: the communicator is alive.
        let finalize = || unsafe { (self.api.functions.ncclCommFinalize)(self.handle as Handle) };
        self.gpu.enter(|| self.api.checked("ncclCommFinalize", finalize()))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: this is the communicator's last use.
        self.gpu
            .enter(|| Ok(unsafe { (self.api.functions.ncclCommAbort)(self.handle as Handle) }))
            .ok();
    }
}
