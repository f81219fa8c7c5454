//! The reduce-scatter of gradients.

use std::collections::HashMap;
use std::sync::Arc;

use crate::backend::{Bindings, Engine, KernelConfig, Program};
use crate::op::Arena;
use crate::plan::plan_reduce;
use crate::transport::{ProcessGroup, Transport};
use crate::{Block, DType, Device, Error, Ledger, Parameter, ProductKernel, Result, Tensor};

/// What is made of the ranks' gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum, added in rank order in f32.
    Sum,
    /// That sum, divided by the number of ranks.
    Mean,
}

/// Takes a whole gradient from every rank, and gives each its block of their sum. The bits depend on
/// the gradients and their order, and never on the sharding.
pub struct Reducer {
    engine: Engine,
    /// Parameters of one shape and sharding share one.
    programs: Vec<Program>,
    targets: HashMap<String, Target>,
    dtype: DType,
    world: ProcessGroup,
}

struct Target {
    shape: Vec<usize>,
    block: Block,
    program: usize,
}

impl Reducer {
    /// For gradients of one type, which is the one that they travel in. It reserves at most 64 MiB
    /// of exchange buffers, and larger gradients go through in slices.
    pub fn new(
        device: &Device,
        transport: Arc<dyn Transport>,
        parameters: &[Parameter],
        dtype: DType,
        reduction: Reduction,
    ) -> Result<Self> {
        let world = ProcessGroup::new(device, Some(transport))?;
        let (rank, ranks) = (world.rank(), world.size());
        let divisor = if reduction == Reduction::Mean { ranks as f32 } else { 1.0 };
        let (mut programs, mut targets) = (Vec::new(), HashMap::new());
        let mut fingerprint = vec![format!("a {reduction:?} of {dtype} gradients")];
        let engine = Engine::new(device, KernelConfig::shipped(ProductKernel::Auto), 1, 0)
            .and_then(|mut engine| {
                let mut known = HashMap::new();
                for parameter in parameters {
                    let Parameter { name, shape, .. } = parameter;
                    let (sharding, block) = parameter.place(device, rank, ranks)?;
                    fingerprint.push(parameter.describe(&sharding));
                    let program = *known.entry((shape, sharding.clone())).or_insert(programs.len());
                    if program == programs.len() {
                        let plan = plan_reduce(shape, &sharding, rank, dtype, divisor)?;
                        programs.push(engine.prepare(plan)?);
                    }
                    let target = Target { shape: shape.clone(), block, program };
                    if targets.insert(name.clone(), target).is_some() {
                        return Err(Error::tensor(name, "two parameters have this name"));
                    }
                }
                Ok(engine)
            });
        let mut engine = world.agree_on(engine, |_| fingerprint)?;
        if let Some(largest) = programs.iter().max_by_key(|it| it.plan.bytes(Arena::Exchange)) {
            engine.prepare_exchanges(&largest.plan, &world)?;
        }
        Ok(Self { engine, programs, targets, dtype, world })
    }

    /// Queues one parameter's reduction on the device's stream. `block` is shaped like the rank's
    /// weight, and the result is rounded to its type. Both tensors may have any strides.
    pub fn reduce(&mut self, name: &str, gradient: &Tensor, block: &Tensor) -> Result<()> {
        let refuse = |reason: String| Err(Error::tensor(name, reason));
        let Some(target) = self.targets.get(name) else {
            return refuse("the reducer was not given it".into());
        };
        let (device, dtype, shape) = (&self.engine.device, self.dtype, &target.shape);
        let is_alike = (gradient.dtype(), gradient.shape()) == (dtype, shape);
        if !is_alike || !device.reaches(gradient.memory()) {
            let wanted = format!("{dtype} {shape:?} on {device}");
            return refuse(format!("its gradient is {gradient:?}, not {wanted}"));
        }
        if !target.block.is_held_by(block.shape()) || !device.reaches(block.memory()) {
            let shape = target.block.shape();
            return refuse(format!("its block is {block:?}, not {shape:?} on {device}"));
        }
        if block.overlaps(gradient) || block.overlaps_itself() {
            return refuse("its block must have elements of its own".into());
        }
        self.world.check().and(self.world.check_open())?;
        let bindings = Bindings::input_and_output(gradient, block);
        let run = self.engine.bind(&self.programs[target.program], bindings);
        run.and_then(|run| run.execute(self.world.transport()))
            .inspect_err(|error| self.world.abort(error))
    }

    /// The memory that it holds on this rank.
    pub fn ledger(&self) -> Ledger {
        let ledger = self.engine.ledger(self.programs.iter());
        Ledger { table_bytes: ledger.table_bytes + self.world.bytes(), ..ledger }
    }
}
