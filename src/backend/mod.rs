//! Runs plans. The CPU and CUDA backends take the very same ones.

mod bindings;
mod cpu;
pub(crate) mod cuda;
mod probe;

pub(crate) use bindings::{Bindings, Rates};
pub(crate) use probe::Arithmetic;

use crate::kernel::Kit;
use crate::plan::{Arena, Plan, Queue, Work};
use crate::transport::{Exchange, Team, Transport};
use crate::{Device, Error, Ledger, Memory, Result};

/// What the guard leaves in its word if every gradient is good.
pub(crate) const NO_BAD_TENSOR: u32 = Team::NO_VERDICT;

/// Each [`Arena`].
type Workspace = [Memory; Arena::COUNT];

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
}

/// One rank's backend, with the workspace that all its programs share.
pub(crate) struct Engine {
    device: Device,
    kit: Kit,
    workspace: Workspace,
    /// What was asked for. An allocator may give more on one rank than on another.
    asked_bytes: [usize; Arena::COUNT],
    cuda: Option<cuda::Runner>,
}

impl Engine {
    /// Has room to bind this many tensors and clip factors.
    pub fn new(device: &Device, kit: Kit, tensors: usize, clip_factors: usize) -> Result<Self> {
        if let (Some(folder), None) = (&kit.sources.folder, device.stream()) {
            return Err(Error::file(folder, "its kernels need the cuda backend"));
        }
        let cuda =
            device.stream().map(|stream| cuda::Runner::new(device, stream, tensors, clip_factors));
        Ok(Self {
            device: device.clone(),
            kit,
            workspace: std::array::from_fn(|_| Memory::empty(device)),
            asked_bytes: [0; Arena::COUNT],
            cuda: cuda.transpose()?,
        })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn kit(&self) -> &Kit {
        &self.kit
    }

    #[cfg(feature = "cli")]
    pub fn arena(&self, arena: Arena) -> &Memory {
        &self.workspace[arena as usize]
    }

    /// Its own memory, and the tables of these programs.
    pub fn ledger<'a>(&self, programs: impl Iterator<Item = &'a Program>) -> Ledger {
        let tables = programs.filter_map(|program| program.launches.as_ref());
        let tables = tables.map(cuda::Launches::table_bytes).sum::<usize>();
        let bindings = self.cuda.as_ref().map_or(0, cuda::Runner::table_bytes);
        Ledger::of_workspace(self.workspace.each_ref().map(Memory::len), tables + bindings)
    }

    /// Compiles and allocates, so that running does neither. The exchange arena is left to
    /// [`Self::prepare_exchanges`].
    pub fn prepare(&mut self, plan: Plan) -> Result<Program> {
        let launches =
            self.cuda.as_mut().map(|runner| runner.prepare(&plan, &self.kit)).transpose()?;
        for arena in [Arena::Scratch, Arena::Staging] {
            if self.lacks(&plan, arena) {
                self.replace(arena, plan.bytes(arena), self.device.allocate(plan.bytes(arena))?);
            }
        }
        Ok(Program { plan, launches })
    }

    pub fn lacks(&self, plan: &Plan, arena: Arena) -> bool {
        plan.bytes(arena) > self.asked_bytes[arena as usize]
    }

    /// All ranks must call this together, and only once they know that their plans match.
    pub fn prepare_exchanges(&mut self, plan: &Plan, team: &Team) -> Result<()> {
        if self.lacks(plan, Arena::Exchange) {
            let bytes = plan.bytes(Arena::Exchange);
            self.replace(Arena::Exchange, bytes, team.exchange_memory(bytes)?);
        }
        Ok(())
    }

    /// Gives back what [`Self::prepare`] took. No earlier program may run after this.
    pub fn release(&mut self) {
        for arena in [Arena::Scratch, Arena::Staging] {
            self.replace(arena, 0, Memory::empty(&self.device));
        }
    }

    fn replace(&mut self, arena: Arena, asked_bytes: usize, memory: Memory) {
        (self.workspace[arena as usize], self.asked_bytes[arena as usize]) = (memory, asked_bytes);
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
        let device = &self.engine.device;
        device.traced(
            device,
            Queue::Compute,
            || ("guard", None),
            || match self.on_gpu() {
                Some((runner, launches)) => runner.guard(launches, verdict),
                None => cpu::guard(&self.program.plan, self.bindings, verdict),
            },
        )
    }

    /// Issues the operations. When the device's stream has done them, so have all others.
    pub fn execute(&self, transport: Option<&dyn Transport>) -> Result<()> {
        let Engine { device, workspace, .. } = self.engine;
        let plan = &self.program.plan;
        let [_, exchanges, staging] = workspace;
        let pinned = || self.bindings.pinned.ok_or_else(|| Error::Plan("nothing is pinned".into()));
        let transfer = |device: &Device, work: &Work| match work {
            Work::Exchange(exchange) => {
                let (sends, receives) = (&exchange.sends, &exchange.receives);
                let transport =
                    transport.ok_or_else(|| Error::Plan("an exchange has no transport".into()))?;
                transport.all_to_all(&Exchange { device, memory: exchanges, sends, receives })
            }
            Work::Fetch(transfers) => transfers.iter().try_for_each(|transfer| {
                device.copy(staging, transfer.staging, pinned()?, transfer.pinned.clone())
            }),
            Work::WriteBack(transfers) => transfers.iter().try_for_each(|transfer| {
                let staged = transfer.staging..transfer.staging + transfer.pinned.len();
                device.copy(pinned()?, transfer.pinned.start, staging, staged)
            }),
            kernel => Err(Error::Plan(format!("{} has no launch", kernel.name()))),
        };
        match self.on_gpu() {
            Some((runner, launches)) => {
                runner.execute(plan, launches, self.bindings, workspace, &transfer)
            }
            None => cpu::execute(plan, self.bindings, device, workspace, &transfer),
        }
    }
}

/// Runs an operation that only moves bytes, on a stream. Both backends do that alike.
type Mover<'a> = &'a dyn Fn(&Device, &Work) -> Result<()>;
