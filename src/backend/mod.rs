//! Runs plans. The CPU and CUDA backends take the very same ones.

mod bindings;
mod cpu;
pub(crate) mod cuda;
mod probe;

pub(crate) use bindings::{Bindings, Rates};
pub(crate) use probe::Arithmetic;

use crate::plan::{self, Plan};
use crate::transport::{Exchange, Transport};
use crate::{Device, Error, Memory, ProductKernel, Result};

/// What the guard leaves in its word if every gradient is good.
pub(crate) const NO_BAD_TENSOR: u32 = u32::MAX;

/// A plan that is ready to run on one engine.
pub(crate) struct Program {
    pub plan: Plan,
    launches: Option<cuda::Launches>,
}

impl Program {
    /// The product kernels that it runs, by name.
    pub fn product_kernels(&self) -> Vec<String> {
        self.launches
            .as_ref()
            .map_or_else(|| vec![cpu::product_kernel()], cuda::Launches::product_kernels)
    }

    pub fn table_bytes(&self) -> usize {
        self.launches.as_ref().map_or(0, cuda::Launches::table_bytes)
    }
}

/// One rank's backend, with the workspace that all its programs share.
pub(crate) struct Engine {
    device: Device,
    product: ProductKernel,
    workspace: Memory,
    cuda: Option<cuda::Runner>,
}

impl Engine {
    /// Has room to bind this many tensors and clip factors.
    pub fn new(
        device: &Device,
        product: ProductKernel,
        tensors: usize,
        clip_factors: usize,
    ) -> Result<Self> {
        let cuda =
            device.stream().map(|stream| cuda::Runner::new(device, stream, tensors, clip_factors));
        Ok(Self {
            device: device.clone(),
            product,
            workspace: device.allocate(0)?,
            cuda: cuda.transpose()?,
        })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Scratch and bindings. Each program has its tables besides.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace.len() + self.cuda.as_ref().map_or(0, cuda::Runner::table_bytes)
    }

    /// Compiles and allocates, so that running does neither.
    pub fn prepare(&mut self, plan: Plan) -> Result<Program> {
        let launches =
            self.cuda.as_ref().map(|runner| runner.prepare(&plan, self.product)).transpose()?;
        if plan.workspace_bytes > self.workspace.len() {
            self.workspace = self.device.allocate(plan.workspace_bytes)?;
        }
        Ok(Program { plan, launches })
    }

    /// Gives the slots their addresses, for the calls that follow.
    pub fn bind<'a>(
        &'a mut self,
        program: &'a Program,
        bindings: &'a Bindings<'a>,
    ) -> Result<Run<'a>> {
        if let Some(runner) = &mut self.cuda {
            runner.bind(bindings, &self.workspace)?;
        }
        Ok(Run { engine: self, program, bindings })
    }
}

/// A program with its slots bound.
pub(crate) struct Run<'a> {
    engine: &'a Engine,
    program: &'a Program,
    bindings: &'a Bindings<'a>,
}

impl Run<'_> {
    fn on_gpu(&self) -> Option<(&cuda::Runner, &cuda::Launches)> {
        self.engine.cuda.as_ref().zip(self.program.launches.as_ref())
    }

    /// Lowers the u32 at the start of `verdict` to the first tensor with a bad gradient.
    pub fn guard(&self, verdict: &Memory) -> Result<()> {
        match self.on_gpu() {
            Some((runner, launches)) => runner.guard(launches, verdict),
            None => cpu::guard(&self.program.plan, self.bindings, verdict),
        }
    }

    /// Issues the operations. When the device's stream has done them, so have all others.
    pub fn execute(&self, transport: Option<&dyn Transport>) -> Result<()> {
        let Engine { device, workspace, .. } = self.engine;
        let exchange = |device: &Device, plan::Exchange { sends, receives }: &plan::Exchange| {
            let transport =
                transport.ok_or_else(|| Error::Plan("an exchange has no transport".into()))?;
            transport.all_to_all(&Exchange { device, memory: workspace, sends, receives })
        };
        let plan = &self.program.plan;
        match self.on_gpu() {
            Some((runner, launches)) => {
                runner.execute(plan, launches, self.bindings, workspace, &exchange)
            }
            None => cpu::execute(plan, self.bindings, device, workspace, &exchange),
        }
    }
}

/// Runs one of a plan's exchanges on a stream.
type Exchanger<'a> = &'a dyn Fn(&Device, &plan::Exchange) -> Result<()>;
