//! One rank's backend: its workspace, and the programs that run in it.

use super::bindings::{Bindings, Bound, Workspace};
use super::config::KernelConfig;
use super::{cpu, cuda};
use crate::op::{Arena, Evict, Fetch, FunctionCall, Matrices, Slot, SquareSum, Work, WriteBack};
use crate::plan::{Plan, Queue};
use crate::transport::{Exchange, ProcessGroup, Transport};
use crate::{Device, Error, Ledger, Memory, Result, Tensor};

/// A plan that is ready to run on one engine.
pub(crate) struct Program {
    pub plan: Plan,
    launches: Option<cuda::Launches>,
}

impl Program {
    /// The product kernels that it runs, by name.
    pub fn product_kernels(&self) -> Vec<String> {
        let Some(launches) = &self.launches else { return vec![cpu::product_kernel()] };
        launches.product_kernels()
    }
}

/// One rank's backend, with the workspace that all its programs share.
pub(crate) struct Engine {
    pub device: Device,
    pub kernels: KernelConfig,
    workspace: Workspace,
    /// What was asked for. An allocator may give more on one rank than on another.
    asked_bytes: [usize; Arena::COUNT],
    pub(super) cuda: Option<cuda::Runner>,
}

impl Engine {
    /// Has room to bind this many tensors and clip factors.
    pub fn new(
        device: &Device,
        kernels: KernelConfig,
        tensors: usize,
        clip_factors: usize,
    ) -> Result<Self> {
        if let (Some(folder), None) = (&kernels.sources.folder, device.stream()) {
            return Err(Error::file(folder, "its kernels need the cuda backend"));
        }
        let table = || cuda::BindingTable::new(device, tensors, clip_factors);
        let cuda = device.stream().map(|stream| Ok(cuda::Runner::new(device, stream, table()?)));
        let (cuda, workspace) = (cuda.transpose()?, std::array::from_fn(|_| Memory::empty(device)));
        let asked_bytes = [0; Arena::COUNT];
        Ok(Self { device: device.clone(), kernels, workspace, asked_bytes, cuda })
    }

    pub fn arena(&self, arena: Arena) -> &Memory {
        &self.workspace[arena as usize]
    }

    /// Its own memory, and the tables of these programs.
    pub fn ledger<'a>(&self, programs: impl Iterator<Item = &'a Program>) -> Ledger {
        let tables = programs.filter_map(|program| program.launches.as_ref());
        let tables = tables.map(cuda::Launches::table_bytes).sum::<usize>();
        let bindings = self.cuda.as_ref().map_or(0, |runner| runner.table.bytes());
        Ledger::of_workspace(self.workspace.each_ref().map(Memory::len), tables + bindings)
    }

    /// Compiles and allocates, so that running does neither. The exchange arena is left to
    /// [`Self::prepare_exchanges`].
    pub fn prepare(&mut self, plan: Plan) -> Result<Program> {
        self.require_no_capture()?;
        let launches =
            self.cuda.as_mut().map(|runner| runner.prepare(&plan, &self.kernels)).transpose()?;
        self.reserve(&plan).map(|()| Program { plan, launches })
    }

    /// Allocates whatever the plan lacks of the scratch and the staging ring.
    pub fn reserve(&mut self, plan: &Plan) -> Result<()> {
        for arena in [Arena::Scratch, Arena::Staging] {
            if self.lacks(plan, arena) {
                self.require_no_capture()?;
                self.replace(arena, plan.bytes(arena), self.device.allocate(plan.bytes(arena))?);
            }
        }
        Ok(())
    }

    fn require_no_capture(&self) -> Result<()> {
        let can_capture = self.cuda.as_ref().is_some_and(|runner| runner.table.decision.is_some());
        if can_capture && self.device.is_capturing()? {
            let reason = "this step needs a new plan, which cannot be made in a CUDA graph; first take \
                a step outside it, with gradients for the same parameters and any logits";
            return Err(Error::option("capturable", reason));
        }
        Ok(())
    }

    fn lacks(&self, plan: &Plan, arena: Arena) -> bool {
        plan.bytes(arena) > self.asked_bytes[arena as usize]
    }

    /// All ranks must call this together, and only once they know that their plans match.
    pub fn prepare_exchanges(&mut self, plan: &Plan, world: &ProcessGroup) -> Result<()> {
        if self.lacks(plan, Arena::Exchange) {
            let bytes = plan.bytes(Arena::Exchange);
            self.replace(Arena::Exchange, bytes, world.exchange_memory(bytes)?);
        }
        Ok(())
    }

    /// Gives an arena back. A program that uses it must [`Self::reserve`] before it runs again.
    pub fn release(&mut self, arena: Arena) {
        self.replace(arena, 0, Memory::empty(&self.device));
    }

    fn replace(&mut self, arena: Arena, asked_bytes: usize, memory: Memory) {
        (self.workspace[arena as usize], self.asked_bytes[arena as usize]) = (memory, asked_bytes);
    }

    /// Gives the slots their addresses, for the calls that follow.
    pub fn bind<'a>(&'a mut self, program: &'a Program, bindings: Bindings<'a>) -> Result<Run<'a>> {
        if let Some(runner) = &mut self.cuda {
            runner.table.bind(&bindings, &self.workspace)?;
        }
        Ok(Run { engine: self, program, bindings })
    }
}

/// A program with its slots bound.
pub(crate) struct Run<'a> {
    pub engine: &'a mut Engine,
    program: &'a Program,
    pub(super) bindings: Bindings<'a>,
}

impl Run<'_> {
    fn on_gpu(&self) -> Option<(&cuda::Runner, &cuda::Launches)> {
        self.engine.cuda.as_ref().zip(self.program.launches.as_ref())
    }

    pub fn plan(&self) -> &Plan {
        &self.program.plan
    }

    /// The memory that it uses and that a later plan may replace.
    pub fn workspace(&self) -> impl Iterator<Item = &Memory> {
        self.engine.workspace.iter().chain(self.program.launches.iter().map(|it| &it.tables))
    }

    /// Whether it needs larger exchanges than the programs before it.
    pub fn lacks_exchanges(&self) -> bool {
        self.engine.lacks(&self.program.plan, Arena::Exchange)
    }

    /// As [`Engine::prepare_exchanges`], for a program that may need more than those before it.
    pub fn prepare_exchanges(self, world: &ProcessGroup) -> Result<Self> {
        if !self.lacks_exchanges() {
            return Ok(self);
        }
        self.engine.prepare_exchanges(&self.program.plan, world)?;
        self.engine.bind(self.program, self.bindings)
    }

    /// Lowers the u32 at the start of `verdict` to the first tensor with a bad gradient, and starts
    /// any [`Self::square_sum`].
    pub fn guard(&self, verdict: &Memory) -> Result<()> {
        let (Engine { device, workspace, .. }, bindings) = (&*self.engine, &self.bindings);
        let bound = &Bound { device, bindings, workspace, verdict: Some(verdict) };
        if !self.program.plan.grad_norm.is_empty() {
            device.fill_range(self.engine.arena(Arena::Scratch), 0..SquareSum::BYTES, 0)?;
        }
        let guard = || match self.on_gpu() {
            Some((runner, launches)) => runner.guard(launches, bound),
            None => self.program.plan.first_pass().try_for_each(|work| work.run(bound)),
        };
        let traced = || device.traced((device, Queue::Compute), "guard", || None, guard);
        device.borrow(bindings.memories().chain(workspace).chain([verdict]), traced)
    }

    /// Waits for this rank's share of the gradients' sum of squares, as [`SquareSum::pack`] gives it.
    pub fn square_sum(&self) -> Result<[u64; 4]> {
        if self.program.plan.grad_norm.is_empty() {
            return Ok([0; 4]);
        }
        let scratch = self.engine.arena(Arena::Scratch);
        Ok(SquareSum::pack(&self.engine.device.read(scratch, 0..SquareSum::BYTES)?))
    }

    /// Gives each tensor the factor that its gradient is read with.
    pub fn scale_gradients(mut self, factors: impl Iterator<Item = f32>) -> Result<Self> {
        let options = self.bindings.options.iter_mut();
        options.zip(factors).for_each(|(options, factor)| options.gradient_factor = factor);
        self.engine.bind(self.program, self.bindings)
    }

    /// Issues the operations. When the device's stream has done them, so have all others.
    pub fn execute(&self, transport: Option<&dyn Transport>) -> Result<()> {
        self.execute_calling(transport, &|_, _| Err(Error::Plan("it has no function".into())))
    }

    /// The same for a plan that may call `function`, with a batch's d and its U.
    pub fn execute_calling(
        &self,
        transport: Option<&dyn Transport>,
        function: &dyn Fn(&Tensor, &Tensor) -> Result<()>,
    ) -> Result<()> {
        let Engine { device, workspace, .. } = &*self.engine;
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
            Work::Fetch(Fetch(transfers)) => transfers.iter().try_for_each(|transfer| {
                device.copy(staging, transfer.staging, pinned()?, transfer.pinned.clone())
            }),
            Work::WriteBack(WriteBack(transfers)) => transfers.iter().try_for_each(|transfer| {
                let staged = transfer.staging..transfer.staging + transfer.pinned.len();
                device.copy(pinned()?, transfer.pinned.start, staging, staged)
            }),
            Work::Evict(Evict(copies)) => copies.iter().try_for_each(|copy| {
                let buffer = self.bindings.get(copy.tensor, copy.role)?;
                device.copy(pinned()?, copy.pinned.start, buffer.memory(), buffer.byte_range())
            }),
            Work::Function(FunctionCall { count, d, u }) => {
                function(&self.view(d, *count)?, &self.view(u, *count)?)
            }
            kernel => Err(Error::Plan(format!("{} has no launch", kernel.name()))),
        };
        let bound = &Bound { device, bindings: &self.bindings, workspace, verdict: None };
        device.borrow(self.bindings.memories().chain(workspace), || match self.on_gpu() {
            Some((runner, launches)) => runner.execute(plan, launches, bound, &transfer),
            None => cpu::execute(plan, bound, device, &transfer),
        })
    }

    fn view(&self, batch: &Matrices, count: usize) -> Result<Tensor> {
        let Slot::Workspace(arena, dtype) = batch.slot else {
            return Err(Error::Plan("a function's batch is not in the workspace".into()));
        };
        let (shape, strides) =
            ([count, batch.rows, batch.columns], [batch.batch_stride, batch.stride, 1]);
        Tensor::view(self.engine.arena(arena), dtype, batch.start, &shape, Some(&strides))
    }
}
