//! What a record needs in order to be understood elsewhere.

use std::sync::LazyLock;
use std::time::SystemTime;

use serde_json::{Value, json};

use crate::backend::cuda::nvrtc::Nvrtc;
use crate::device::driver;
use crate::{Device, digest, kernel};

/// The date, and a name for this run. Programs that time side by side share `ORTHOSTEP_RUN`.
static RUN: LazyLock<(String, String)> = LazyLock::new(|| {
    let now = humantime::format_rfc3339_nanos(SystemTime::now()).to_string();
    let own = || digest(&[now.as_bytes(), &std::process::id().to_le_bytes()])[..12].into();
    (now[..10].into(), std::env::var("ORTHOSTEP_RUN").unwrap_or_else(|_| own()))
});

pub(super) fn run_name() -> &'static str {
    &RUN.1
}

pub(super) fn environment(device: &Device) -> Value {
    let version = |(major, minor): (u32, u32)| format!("{major}.{minor}");
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "device": device.gpu().map_or("cpu", |gpu| &gpu.name),
        "driver": device.gpu().and_then(|_| driver_release()),
        "driver_cuda": device.gpu().and_then(|_| driver::version().ok()).map(version),
        "nvrtc": device.gpu().and_then(|_| Nvrtc::get().ok()).map(|nvrtc| version(nvrtc.version)),
        "kernels": kernel::Sources::shipped().digest,
        "run": RUN.1,
        "date": RUN.0,
    })
}

/// Such as 580.82.07. The driver's own calls give only the CUDA version.
fn driver_release() -> Option<String> {
    let text = std::fs::read_to_string("/proc/driver/nvidia/version").ok()?;
    let is_release =
        |word: &&str| word.contains('.') && word.chars().all(|c| c.is_ascii_digit() || c == '.');
    text.split_whitespace().find(is_release).map(String::from)
}
