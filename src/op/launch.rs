//! A kernel launch as data. Making one needs no GPU, so a forecast can do it too.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::{BindingPointers, LANES, Matrices, Slot};
use crate::{DType, Result};

/// One compiled form of a kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    /// Of the kernel, and of its file.
    pub name: &'static str,
    /// What tells it from the kernel's other variants, in words.
    pub detail: String,
    /// What users are told ran, if it multiplies matrices.
    pub product_kernel: Option<String>,
    /// The compiler's `-D` options.
    pub definitions: Vec<(&'static str, String)>,
    pub threads: usize,
    /// Dynamic shared memory.
    pub shared_bytes: usize,
    /// The registers that each thread must start with, if it moves them between warps.
    pub registers: Option<usize>,
    /// Whether it keeps a whole iteration's symmetric matrices out of global memory.
    pub is_resident: bool,
}

impl Variant {
    /// Such a kernel has one variant, which reads types from its bindings.
    pub fn elementwise(name: &'static str) -> Self {
        Self { name, threads: LANES, ..Self::default() }
    }

    /// A product kernel. `numbers` become `-D` options, and `shape` says the same in words.
    pub fn product(
        (name, shape): (&'static str, String),
        operand: DType,
        numbers: &[(&'static str, usize)],
        [threads, shared_bytes]: [usize; 2],
    ) -> Self {
        let numbers = [numbers, &[("THREADS", threads), ("SHARED_BYTES", shared_bytes)]].concat();
        let numbers = numbers.into_iter().map(|(name, value)| (name, value.to_string()));
        let definitions = numbers.chain([("OPERAND", operand.name().to_uppercase())]).collect();
        let detail = format!("{shape} {operand}");
        Self { name, detail, definitions, threads, shared_bytes, ..Self::default() }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(format!("{} {}", self.name, self.detail).trim_end())
    }
}

/// The addresses that are known only when a plan runs.
pub(crate) struct Addresses<'a> {
    pub bindings: BindingPointers,
    /// Of each tensor's [`StepOptions`](super::StepOptions).
    pub options: u64,
    pub scratch: u64,
    /// Of the first of [`Tables::words`].
    pub tables: u64,
    /// Of [`Tables::counters`] words of 32 bits, which are zero between launches.
    pub counters: u64,
    /// Of the `scratch_bytes` of `launch.json`.
    pub spare: u64,
    /// Of the word that the guard lowers.
    pub verdict: u64,
    pub slot: &'a dyn Fn(Slot) -> Result<u64>,
    /// Encodes a `CUtensorMap` from an address, three sizes and two strides in bytes.
    pub tensor_map: &'a dyn Fn(u64, [u64; 3], [u64; 2]) -> Result<[u64; 16]>,
}

impl Addresses<'_> {
    /// Of the first of a product's operands, whose elements have 16 bits.
    pub fn matrices(&self, matrices: Matrices) -> Result<u64> {
        Ok((self.slot)(matrices.slot)? + 2 * matrices.start as u64)
    }
}

/// Makes the bytes of each of a kernel's parameters.
pub(crate) type Parameters = Box<dyn Fn(&Addresses) -> Result<Vec<Vec<u8>>> + Send + Sync>;

pub(crate) struct Launch {
    pub variant: Variant,
    pub blocks: usize,
    pub parameters: Parameters,
    /// The operations of the plan that it stands for.
    pub ops: Range<usize>,
}

/// What a plan's launches read from device memory, and what they count in.
#[derive(Default)]
pub(crate) struct Tables {
    pub words: Vec<u64>,
    pub counters: usize,
    /// Where each shared list starts, by its address.
    shared: HashMap<usize, usize>,
}

impl Tables {
    /// Returns the word where the list starts.
    pub fn add(&mut self, list: &[u64]) -> usize {
        self.words.extend(list);
        self.words.len() - list.len()
    }

    /// Stores a list only once, and returns its words. The caller keeps it alive.
    pub fn share(&mut self, list: &Arc<[u64]>) -> Range<usize> {
        let key = list.as_ptr() as usize;
        let start = self.shared.get(&key).copied().unwrap_or_else(|| self.add(list));
        self.shared.insert(key, start);
        start..start + list.len()
    }
}
