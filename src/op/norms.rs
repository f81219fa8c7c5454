//! Adds each matrix's block sums, and gives 1 / max(‖d‖, eps) as two f32 factors.

use super::*;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Norms {
    pub matrices: usize,
    /// The sums that each matrix has.
    pub blocks: usize,
    /// Bytes of the scratch.
    pub sums: usize,
    pub factors: usize,
    pub eps: f64,
}

cuda_struct! {
    struct NormsArguments {
        sums: u64,
        factors: u64,
        blocks: u64,
        eps: f64,
    }
}

impl Operation for Norms {
    const NAME: &'static str = "norms";

    fn layouts() -> Vec<StructLayout> {
        NormsArguments::layouts()
    }

    fn accesses(&self, all: &mut Accesses) {
        all.bytes(READ, Arena::Scratch, self.sums, self.matrices * self.blocks * SUM_BYTES);
        all.bytes(WRITE, Arena::Scratch, self.factors, self.matrices * SUM_BYTES);
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        let sums: Vec<f64> = host.read_values(self.sums, self.matrices * self.blocks)?;
        let factors = sums.chunks(self.blocks).map(|sums| {
            let size = tree_sum(sums.iter().map(|&sum| [sum])).sqrt();
            let divisor = if size > self.eps { size } else { self.eps };
            // One factor alone could leave f32's range.
            let coarse = match (1u128 << 64) as f64 {
                limit if divisor > limit => 1.0 / limit,
                limit if divisor < 1.0 / limit => limit,
                _ => 1.0,
            };
            [coarse as f32, if size == 0.0 { 0.0 } else { (1.0 / (divisor * coarse)) as f32 }]
        });
        host.write_scratch(self.factors, bytemuck::cast_slice(&factors.collect::<Vec<_>>()))
    }

    fn launch(&self, _: &mut Tables, ops: Range<usize>) -> Option<Launch> {
        let Self { matrices, blocks, sums, factors, eps } = *self;
        let parameters = Box::new(move |at: &Addresses| {
            let [sums, factors] = [sums, factors].map(|byte| at.scratch + byte as u64);
            let arguments = NormsArguments { sums, factors, blocks: blocks as u64, eps };
            // The shipped kernel takes one struct, but one exported by release 0.1 takes its fields as
            // four parameters. The driver reads only the parameters and the bytes that a kernel
            // declares, so parameter i is the struct from field i on, which suits both.
            let bytes = bytemuck::bytes_of(&arguments);
            Ok((0..bytes.len()).step_by(8).map(|start| bytes[start..].to_vec()).collect())
        });
        let variant = Variant::elementwise(Self::NAME);
        Some(Launch { variant, blocks: matrices, parameters, ops })
    }
}
