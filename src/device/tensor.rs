//! A typed, strided view of memory.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

use super::{Device, Memory};
use crate::model::checked_len;
use crate::{DType, Error, Result};

/// A view of [`Memory`] with a type, a shape and strides. Clones share the memory.
#[derive(Clone)]
pub struct Tensor {
    memory: Memory,
    dtype: DType,
    /// In elements, like the strides.
    offset: usize,
    /// Inline, as a step views every gradient anew.
    shape: SmallVec<[usize; 3]>,
    /// `None` if the elements are consecutive, in row-major order.
    strides: Option<Vec<usize>>,
}

impl Tensor {
    /// A new tensor of zeros.
    pub fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let memory = device.allocate(checked_len("to allocate", shape)? * dtype.bytes())?;
        memory.device().fill(&memory, 0)?;
        Self::view(&memory, dtype, 0, shape, None)
    }

    /// A new tensor of these row-major values, rounded to `dtype`.
    pub fn from_f32(device: &Device, dtype: DType, shape: &[usize], data: &[f32]) -> Result<Self> {
        Self::from_bytes(device, dtype, shape, &dtype.to_bytes(data))
    }

    /// A new tensor of these row-major, little-endian elements.
    pub fn from_bytes(device: &Device, dtype: DType, shape: &[usize], data: &[u8]) -> Result<Self> {
        if checked_len("to upload", shape)? * dtype.bytes() != data.len() {
            let reason = format!("{} bytes do not fit {dtype} of shape {shape:?}", data.len());
            return Err(Error::tensor("to upload", reason));
        }
        let memory = device.allocate(data.len())?;
        memory.device().write(&memory, 0, data)?;
        Self::view(&memory, dtype, 0, shape, None)
    }

    /// A view of existing memory. `offset` and `strides` are in elements; `None` is row-major.
    pub fn view(
        memory: &Memory,
        dtype: DType,
        offset: usize,
        shape: &[usize],
        strides: Option<&[usize]>,
    ) -> Result<Self> {
        let refuse = |reason: String| Err(Error::tensor("to view", reason));
        let len = checked_len("to view", shape)?;
        if strides.is_some_and(|strides| strides.len() != shape.len()) {
            return refuse(format!("strides {strides:?} do not go with shape {shape:?}"));
        }
        let is_row_major = |strides: &[usize]| {
            let fits = |axis: usize| strides[axis] == shape[axis + 1..].iter().product::<usize>();
            len == 0 || (0..shape.len()).all(|axis| shape[axis] == 1 || fits(axis))
        };
        let strides = strides.filter(|strides| !is_row_major(strides)).map(<[usize]>::to_vec);
        let shape = SmallVec::from_slice(shape);
        let tensor = Self { memory: memory.clone(), dtype, offset, shape, strides };
        if tensor.byte_range().end > memory.len() {
            return refuse(format!("{tensor:?} reaches past its {} bytes", memory.len()));
        }
        if !memory.address().is_multiple_of(dtype.bytes() as u64) {
            return refuse(format!("address {:#x} is not aligned for {dtype}", memory.address()));
        }
        Ok(tensor)
    }

    /// All of the memory, as a vector.
    pub(crate) fn flat(memory: &Memory, dtype: DType) -> Result<Self> {
        Self::view(memory, dtype, 0, &[memory.len() / dtype.bytes()], None)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The memory that this is a view of.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The address of the first element.
    pub fn address(&self) -> u64 {
        self.memory.address() + (self.offset * self.dtype.bytes()) as u64
    }

    /// The row-major, little-endian elements, once the work queued on its device is done.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.read_run(0..self.len())
    }

    /// Overwrites the elements with these row-major, little-endian ones, in order with the work
    /// queued on its device.
    pub fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        if bytes.len() != self.len() * self.dtype.bytes() || self.overlaps_itself() {
            let reason = format!("{} bytes cannot be written to {self:?}", bytes.len());
            return Err(Error::tensor("to write", reason));
        }
        self.memory.begin_change(self.memory.device())?;
        self.write_run(0, bytes)
    }

    /// The row-major values, widened exactly, once the work queued on its device is done.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        Ok(self.dtype.to_values(&self.to_bytes()?))
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// In elements, unless it is row-major. For the Python package, and not part of the API.
    #[doc(hidden)]
    pub fn strides(&self) -> Option<&[usize]> {
        self.strides.as_deref()
    }

    /// From the first element's first byte to the last one's last. Saturates instead of wrapping.
    pub(crate) fn byte_range(&self) -> Range<usize> {
        let reach = self.strides.as_ref().map_or(self.len(), |strides| {
            let axes = self.shape.iter().zip(strides);
            let steps = axes.map(|(size, stride)| stride.saturating_mul(size - 1));
            steps.fold(1, usize::saturating_add)
        });
        let bytes = |elements: usize| elements.saturating_mul(self.dtype.bytes());
        bytes(self.offset)..bytes(self.offset.saturating_add(reach))
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.address()..self.address() + self.byte_range().len() as u64
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (own, other) = (self.addresses(), other.addresses());
        own.start.max(other.start) < own.end.min(other.end)
    }

    pub(crate) fn is_same_view(&self, other: &Self) -> bool {
        (self.address(), self.dtype, &self.shape, &self.strides)
            == (other.address(), other.dtype, &other.shape, &other.strides)
    }

    /// Whether it is f32 or bf16, contiguous, and aligned for the widest loads.
    pub(crate) fn is_regular(&self) -> bool {
        self.dtype() != DType::F16 && self.strides().is_none() && self.address().is_multiple_of(16)
    }

    /// Whether two indices may name one element, as in a broadcast. Such a view cannot be written.
    pub(crate) fn overlaps_itself(&self) -> bool {
        let strides = self.strides().unwrap_or_default();
        let mut axes: Vec<_> =
            strides.iter().zip(&self.shape).filter(|&(_, &size)| size > 1).collect();
        axes.sort();
        let reach = axes.iter().try_fold(0, |reach, &(&stride, size)| {
            (stride > reach).then(|| reach + stride * (size - 1))
        });
        reach.is_none()
    }

    /// Where a row-major element is in [`Self::byte_range`].
    fn element_bytes(&self, mut index: usize) -> Range<usize> {
        let mut offset = 0;
        for (size, stride) in self.shape.iter().zip(self.strides().unwrap_or_default()).rev() {
            offset += index % size * stride;
            index /= size;
        }
        offset * self.dtype.bytes()..(offset + 1) * self.dtype.bytes()
    }

    fn run_bytes(&self, run: Range<usize>) -> Result<Range<usize>> {
        if run.end > self.len() {
            return Err(Error::Plan(format!("elements {run:?} are outside {self:?}")));
        }
        Ok(run.start * self.dtype.bytes()..run.end * self.dtype.bytes())
    }

    /// [`Self::to_bytes`], for a run of the elements.
    pub(crate) fn read_run(&self, run: Range<usize>) -> Result<Vec<u8>> {
        let (device, all) = (self.memory.device(), self.byte_range());
        let Range { start, end } = self.run_bytes(run.clone())?;
        if self.strides.is_none() {
            return device.read(&self.memory, all.start + start..all.start + end);
        }
        let bytes = device.read(&self.memory, all)?;
        Ok(run.flat_map(|index| &bytes[self.element_bytes(index)]).copied().collect())
    }

    /// Overwrites the elements from `start` on. The gaps of a strided view keep their bytes.
    pub(crate) fn write_run(&self, start: usize, elements: &[u8]) -> Result<()> {
        let (device, all, size) = (self.memory.device(), self.byte_range(), self.dtype.bytes());
        let run = self.run_bytes(start..start + elements.len() / size)?;
        if self.strides.is_none() {
            return device.write(&self.memory, all.start + run.start, elements);
        }
        let mut bytes = device.read(&self.memory, all.clone())?;
        for (index, element) in (start..).zip(elements.chunks(size)) {
            bytes[self.element_bytes(index)].copy_from_slice(element);
        }
        device.write(&self.memory, all.start, &bytes)
    }

    /// Widens a run of row-major elements of a host tensor onto the end of `values`.
    pub(crate) fn load(&self, run: Range<usize>, values: &mut Vec<f32>) -> Result<()> {
        let consecutive = self.run_bytes(run.clone())?;
        self.memory.with_host(self.byte_range(), |bytes| match self.strides {
            None => self.dtype.decode(&bytes[consecutive], values),
            Some(_) => run.for_each(|i| self.dtype.decode(&bytes[self.element_bytes(i)], values)),
        })
    }

    /// Rounds values into a run of row-major elements of a host tensor.
    pub(crate) fn store(&self, start: usize, values: &[f32]) -> Result<()> {
        let consecutive = self.run_bytes(start..start + values.len())?;
        self.memory.with_host_mut(self.byte_range(), |bytes| match self.strides {
            None => self.dtype.encode(values, &mut bytes[consecutive]),
            Some(_) => (start..).zip(values).for_each(|(index, &value)| {
                self.dtype.encode(&[value], &mut bytes[self.element_bytes(index)])
            }),
        })
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let place = if self.memory.is_pinned() { "pinned for" } else { "on" };
        write!(f, "{} {:?} {place} {}", self.dtype, self.shape, self.memory.device())?;
        self.strides.as_ref().map_or(Ok(()), |strides| write!(f, " with strides {strides:?}"))
    }
}
