//! The kernels of a step that the host does not wait for. They are not part of a plan.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable, bytes_of};

use super::cache;
use crate::backend::sources::Sources;
use crate::device::driver::{Function, Grid, Stream};
use crate::op::{BALLOT, Decision, UPLOAD, Upload, VERDICT, Variant};
use crate::{Memory, Result};

#[derive(Clone)]
pub(crate) struct DecisionKernels {
    stream: Stream,
    /// Each with its threads.
    upload: (Function, usize),
    ballot: (Function, usize),
    verdict: (Function, usize),
    /// Whether an upload has been captured. A replay writes again, without the host knowing.
    has_graphs: Arc<AtomicBool>,
}

impl DecisionKernels {
    pub fn load(stream: &Stream, sources: &Sources) -> Result<Self> {
        let variants = [UPLOAD, BALLOT, VERDICT].map(Variant::elementwise);
        let functions = cache::load(stream.gpu(), sources, variants.clone().into())?;
        let [upload, ballot, verdict] = variants.map(|it| (functions[&it], it.threads));
        Ok(Self { stream: stream.clone(), upload, ballot, verdict, has_graphs: Arc::default() })
    }

    /// Writes whole words of 64 bits to the start of the memory. It leaves out the parts that are the same
    /// in `held`, which the memory is known to start with, unless a graph may have changed that.
    pub fn upload(&self, memory: &Memory, bytes: &[u8], held: &[u8]) -> Result<()> {
        let start = memory.address_of(&(0..bytes.len()))?;
        let is_captured = self.stream.is_capturing()?;
        let has_graphs = self.has_graphs.fetch_or(is_captured, Relaxed) || is_captured;
        let (mut upload, most) = (Upload::zeroed(), size_of::<[u64; Upload::WORDS]>());
        for (part, offset) in bytes.chunks(most).zip((0..).step_by(most)) {
            if has_graphs || held.get(offset..offset + part.len()) != Some(part) {
                upload.target = start + offset as u64;
                upload.count = (part.len() / size_of::<u64>()) as u64;
                bytemuck::bytes_of_mut(&mut upload.words)[..part.len()].copy_from_slice(part);
                self.launch(self.upload, &upload)?;
            }
        }
        Ok(())
    }

    pub fn ballot(&self, decision: &Decision) -> Result<()> {
        self.launch(self.ballot, decision)
    }

    pub fn verdict(&self, decision: &Decision) -> Result<()> {
        self.launch(self.verdict, decision)
    }

    fn launch(&self, (function, threads): (Function, usize), parameter: &impl Pod) -> Result<()> {
        let grid = Grid { blocks: 1, threads };
        // SAFETY: the kernel's source asserts its parameter's layout, and the lists that it points to
        // were allocated for the counts beside them. The launch is not a dependent one.
        unsafe { self.stream.launch(function, grid, false, &[bytes_of(parameter).to_vec()]) }
    }
}
