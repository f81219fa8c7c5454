//! `orthostep doctor`

use orthostep_oracle::tensor_core::Simd;
use serde_json::json;

use super::SUCCESS;
use super::backend::Backend;
use super::output::Output;
use crate::backend::Arithmetic;
use crate::backend::cuda::cache;
use crate::backend::cuda::nvrtc::Nvrtc;
use crate::device::driver;
use crate::transport::Nccl;
use crate::{Device, Error, Result};

/// It reports and does not judge, so it succeeds on a machine with no GPU too.
pub(super) fn run(output: Output) -> u8 {
    let mut findings = vec![
        (
            "CPU".to_owned(),
            Ok(format!("{} threads, {}", rayon::current_num_threads(), Simd::detect().name())),
        ),
        (
            "driver".into(),
            driver::version().map(|(major, minor)| format!("supports CUDA {major}.{minor}")),
        ),
        (
            "NVRTC".into(),
            Nvrtc::get().map(|nvrtc| {
                format!("{}.{} at {}", nvrtc.version.0, nvrtc.version.1, nvrtc.path.display())
            }),
        ),
        (
            "NCCL".into(),
            Nccl::library().map(|(version, path)| format!("{version} at {}", path.display())),
        ),
        ("kernel cache".into(), kernel_cache()),
    ];
    match driver::gpu_count() {
        Ok(count) => {
            findings.extend((0..count).map(|ordinal| (format!("GPU {ordinal}"), gpu(ordinal))))
        }
        Err(error) => findings.push(("GPU".into(), Err(error))),
    }
    findings
        .push(("backend".into(), Backend::Auto.resolve().map(|(backend, _)| backend.to_string())));

    let row = |(component, finding): &(String, Result<String>)| {
        let detail = finding.clone().unwrap_or_else(|error| error.to_string());
        output.record(&json!({"component": component, "found": finding.is_ok(), "detail": detail}));
        [component.clone(), if finding.is_ok() { "ok" } else { "no" }.into(), detail]
    };
    output.table(["component", "usable", "detail"], &findings.iter().map(row).collect::<Vec<_>>());
    SUCCESS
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
    let bits = match Arithmetic::matches_model(&device) {
        Ok(true) => "its tensor cores give the CPU's bits".into(),
        Ok(false) => {
            "its tensor cores round otherwise than Hopper's, so its bits differ from the CPU's"
                .into()
        }
        Err(error) => format!("its tensor cores were not probed: {error}"),
    };
    Ok(format!(
        "{}, compute capability {major}.{minor}, {} multiprocessors, {gib} GiB; takes {kernel}; {bits}",
        gpu.name, gpu.multiprocessors
    ))
}
