//! What this machine has: for records, and for `orthostep doctor`.

use std::sync::LazyLock;
use std::time::SystemTime;

use orthostep_oracle::tensor_core::Simd;
use serde_json::{Value, json};

use crate::inspect::{Nvrtc, Sources, cache, digest, driver};
use crate::lab::launch::Backend;
use crate::transport::Nccl;
use crate::{Device, Error, Result};

/// The date, and a name for this run. Programs that time side by side share `ORTHOSTEP_RUN`.
static RUN: LazyLock<(String, String)> = LazyLock::new(|| {
    let now = humantime::format_rfc3339_nanos(SystemTime::now()).to_string();
    let own = || digest(&[now.as_bytes(), &std::process::id().to_le_bytes()])[..12].into();
    (now[..10].into(), std::env::var("ORTHOSTEP_RUN").unwrap_or_else(|_| own()))
});

pub fn run_name() -> &'static str {
    &RUN.1
}

/// What a record needs in order to be understood elsewhere.
pub fn describe(device: &Device) -> Value {
    let version = |(major, minor): (u32, u32)| format!("{major}.{minor}");
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "device": device.gpu().map_or("cpu", |gpu| &gpu.name),
        "tensor_core": device.tensor_core().ok().flatten(),
        "driver": device.gpu().and_then(|_| driver_release()),
        "driver_cuda": device.gpu().and_then(|_| driver::version().ok()).map(version),
        "nvrtc": device.gpu().and_then(|_| Nvrtc::get().ok()).map(|nvrtc| version(nvrtc.version)),
        "kernels": Sources::shipped().digest,
        "run": RUN.1,
        "date": RUN.0,
    })
}

/// The driver's release, such as 580.82.07. The driver's own calls give only the CUDA version.
fn driver_release() -> Option<String> {
    let text = std::fs::read_to_string("/proc/driver/nvidia/version").ok()?;
    let is_release =
        |word: &&str| word.contains('.') && word.chars().all(|c| c.is_ascii_digit() || c == '.');
    text.split_whitespace().find(is_release).map(String::from)
}

/// Each component's name, with a description or the reason that it cannot be used.
pub fn components() -> Vec<(String, Result<String>)> {
    let (threads, simd) = (rayon::current_num_threads(), Simd::detect().name());
    let cpu = format!("{threads} threads, {simd}; rounds as {} by default", Device::cpu().emulated);
    let cuda = |(major, minor)| format!("supports CUDA {major}.{minor}");
    let nvrtc = |Nvrtc { version: (major, minor), path, .. }: &Nvrtc| {
        format!("{major}.{minor} at {}", path.display())
    };
    let nccl = Nccl::library().map(|(version, path)| format!("{version} at {}", path.display()));
    let mut all = vec![
        ("CPU".into(), Ok(cpu)),
        ("driver".into(), driver::version().map(cuda)),
        ("NVRTC".into(), Nvrtc::get().map(nvrtc)),
        ("NCCL".into(), nccl),
        ("kernel cache".into(), kernel_cache()),
    ];
    match driver::gpu_count() {
        Ok(count) => all.extend((0..count).map(|ordinal| (format!("GPU {ordinal}"), gpu(ordinal)))),
        Err(error) => all.push(("GPU".into(), Err(error))),
    }
    all.push(("backend".into(), Backend::Auto.resolve().map(|(backend, _)| backend.to_string())));
    all
}

fn kernel_cache() -> Result<String> {
    let remedy = "kernels will be compiled in every run; set ORTHOSTEP_CACHE to a folder";
    let folder = cache::folder().ok_or_else(|| Error::missing("a home folder", remedy))?;
    let writable = std::fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder));
    writable
        .map(|_| folder.display().to_string())
        .map_err(|error| Error::file(&folder, format!("{}; {remedy}", error.kind())))
}

fn gpu(ordinal: usize) -> Result<String> {
    let (device, gpu) = (Device::cuda(ordinal)?, driver::Gpu::open(ordinal)?);
    let ((major, minor), gib) = (gpu.capability, gpu.memory_bytes()?.1 >> 30);
    let kernel = if gpu.capability == (9, 0) { "the Hopper kernel" } else { "the simple kernel" };
    let bits = match device.tensor_core() {
        Ok(Some(own)) => format!("its tensor cores give the CPU's bits under --tensor-core {own}"),
        Ok(None) => {
            "its tensor cores round as no known ones do, so its bits differ from the CPU's".into()
        }
        Err(error) => format!("its tensor cores were not probed: {error}"),
    };
    Ok(format!(
        "{}, compute capability {major}.{minor}, {} multiprocessors, {gib} GiB; takes {kernel}; {bits}",
        gpu.name, gpu.multiprocessors
    ))
}
