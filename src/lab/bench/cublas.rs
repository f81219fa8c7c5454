//! The baseline: five standard steps in bf16 on cuBLAS, as PyTorch's `baddbmm` runs them. It starts
//! from normalised input and does nothing else, so it favours cuBLAS. No step uses it.

use cudarc::cublas::sys::{self, cublasOperation_t as Operation};

use super::timing::time;
use crate::inspect::{Library, LibrarySpec};
use crate::lab::model::{Array, Shape};
use crate::{DType, Device, Error, Result, Tensor};

const CLASSIC: [f32; 3] = [3.4445, -4.7750, 2.0315];
const PLAIN: Operation = Operation::CUBLAS_OP_N;
const TRANSPOSED: Operation = Operation::CUBLAS_OP_T;

pub(super) struct CublasBaseline {
    device: Device,
    handle: sys::cublasHandle_t,
}

fn checked(call: &str, status: sys::cublasStatus_t) -> Result<()> {
    status.result().map_err(|_| Error::driver(call, format!("{status:?}")))
}

impl CublasBaseline {
    pub fn new(device: &Device) -> Result<Self> {
        let stream =
            device.stream().ok_or_else(|| Error::option("backend", "cuBLAS needs cuda"))?;
        let (files, remedy) =
            (&["libcublas.so.13", "libcublas.so.12"], "run `pip install nvidia-cublas`");
        // Once it is in the process, cudarc finds it by name.
        let (component, variable, companion) =
            ("cuBLAS", "ORTHOSTEP_CUBLAS", Some("libcublasLt.so."));
        Library::find(&LibrarySpec { component, variable, files, companion, remedy })?;
        // SAFETY: this only tries to open the library. Without it, cudarc's calls would panic.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::missing("cuBLAS", remedy));
        }
        let mut handle = std::ptr::null_mut();
        // SAFETY: the pointer is to a live handle, and the device keeps the stream alive.
        stream.gpu().enter(|| unsafe {
            checked("cublasCreate", sys::cublasCreate_v2(&mut handle))?;
            checked("cublasSetStream", sys::cublasSetStream_v2(handle, stream.raw().cast()))
        })?;
        Ok(Self { device: device.clone(), handle })
    }

    /// For all the batches, one after another.
    pub fn milliseconds(&self, batches: &[Shape]) -> Result<f64> {
        let buffers = |&shape: &Shape| {
            let [count, rows, columns] = shape;
            let x = Array::noise(DType::Bf16, &shape, 0, ((rows * columns) as f32).sqrt().recip())
                .upload(&self.device)?;
            let zeros = |shape: Shape| Tensor::zeros(&self.device, DType::Bf16, &shape);
            let square = [count, rows.min(columns), rows.min(columns)];
            Ok([x, zeros(shape)?, zeros(shape)?, zeros(square)?, zeros(square)?])
        };
        let all = batches.iter().map(buffers).collect::<Result<Vec<_>>>()?;
        Ok(time(&self.device, || all.iter().try_for_each(|buffers| self.iterate(buffers)))?.ms)
    }

    fn iterate(&self, [input, even, odd, r, z]: &[Tensor; 5]) -> Result<()> {
        let [a, b, c] = CLASSIC;
        let tall = input.shape()[1] > input.shape()[2];
        let copy = |to: &Tensor, from: &Tensor| {
            self.device.copy(to.memory(), 0, from.memory(), 0..from.memory().len())
        };
        let mut x = input;
        for next in [even, odd].into_iter().cycle().take(5) {
            let (first, second) = if tall { (TRANSPOSED, PLAIN) } else { (PLAIN, TRANSPOSED) };
            self.product(r, 1.0, (x, first), (x, second), 0.0)?;
            copy(z, r)?;
            self.product(z, c, (r, PLAIN), (r, PLAIN), b)?;
            copy(next, x)?;
            let (left, right) = if tall { (x, z) } else { (z, x) };
            self.product(next, 1.0, (left, PLAIN), (right, PLAIN), a)?;
            x = next;
        }
        Ok(())
    }

    /// D = alpha·A·B + beta·D. cuBLAS is column-major, so it is asked for Dᵀ = Bᵀ·Aᵀ.
    fn product(
        &self,
        d: &Tensor,
        alpha: f32,
        a: (&Tensor, Operation),
        b: (&Tensor, Operation),
        beta: f32,
    ) -> Result<()> {
        let size = |tensor: &Tensor, axis: usize| tensor.shape()[axis] as i32;
        let step = |tensor: &Tensor| (tensor.shape()[1] * tensor.shape()[2]) as i64;
        let (bf16, depth) =
            (sys::cudaDataType::CUDA_R_16BF, size(a.0, if a.1 == PLAIN { 2 } else { 1 }));
        let Some(gpu) = self.device.gpu() else { return Ok(()) };
        #[rustfmt::skip]
        // SAFETY: the handle is alive, and every size and stride is that of a live tensor.
        let multiply = || unsafe {
            sys::cublasGemmStridedBatchedEx(
                self.handle, b.1, a.1, size(d, 2), size(d, 1), depth, (&raw const alpha).cast(),
                b.0.address() as _, bf16, size(b.0, 2), step(b.0),
                a.0.address() as _, bf16, size(a.0, 2), step(a.0), (&raw const beta).cast(),
                d.address() as _, bf16, size(d, 2), step(d), size(d, 0),
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        gpu.enter(|| checked("cublasGemmStridedBatchedEx", multiply()))
    }
}

impl Drop for CublasBaseline {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        let destroy = || unsafe { sys::cublasDestroy_v2(self.handle) };
        self.device.gpu().map(|gpu| gpu.enter(|| checked("cublasDestroy", destroy())));
    }
}
