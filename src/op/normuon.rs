//! NorMuon's v, and the factor that takes each line of U to N·‖U‖/‖N‖.

use super::*;

/// One matrix. Its tensor's [`StepOptions::stage`] has β₂ and 1 − β₂.
#[derive(Clone, Debug)]
pub(crate) struct NorMuon {
    pub tensor: usize,
    pub variance: Place,
    pub lines: Lines,
    /// Bytes of the scratch: each line's sum of U², and its factor in f32.
    pub sums: usize,
    pub factors: usize,
}

cuda_struct! {
    pub(crate) struct NorMuonItem {
        extent: BlockRange,
        variance: PlaceRef,
        tensor: u64,
        sums: u64,
        factors: u64,
        lines: u32,
        length: u32,
    }
}

impl Item for NorMuon {
    const KERNEL: &'static str = "normuon";
    type Arguments = NorMuonItem;

    /// It takes one thread block.
    fn len(&self) -> usize {
        1
    }

    fn arguments(&self, extent: BlockRange) -> NorMuonItem {
        let [tensor, sums, factors] = [self.tensor, self.sums, self.factors].map(|it| it as u64);
        let (lines, length) = (self.lines.count() as u32, self.lines.length() as u32);
        NorMuonItem { extent, variance: self.variance.into(), tensor, sums, factors, lines, length }
    }

    fn second_parameter(at: &Addresses) -> Option<u64> {
        Some(at.options)
    }

    fn accesses(&self, all: &mut Accesses) {
        all.bytes(READ, Arena::Scratch, self.sums, self.lines.count() * SUM_BYTES);
        all.place(WRITE, self.variance, self.lines.count());
        all.bytes(WRITE, Arena::Scratch, self.factors, self.lines.count() * size_of::<f32>());
    }

    fn stepped_tensor(&self) -> Option<usize> {
        Some(self.tensor)
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        let ([beta2, gain], length) = (host.options(self.tensor).stage, self.lines.length() as f64);
        let sums: Vec<f64> = host.read_values(self.sums, self.lines.count())?;
        let mut v = host.load(self.variance, sums.len())?;
        for (v, sum) in v.iter_mut().zip(&sums) {
            *v = gain.mul_add((sum / length) as f32, beta2 * *v);
        }
        let inverses = v.iter().map(|&v| 1.0 / (f64::from(v).sqrt() + 1e-10));
        let before = tree_sum(sums.iter().map(|&sum| [sum]));
        let after = tree_sum(sums.iter().zip(inverses.clone()).map(|(sum, s)| [sum * (s * s)]));
        let ratio = if after == 0.0 { 0.0 } else { (before / after).sqrt() };
        let factors: Vec<f32> = inverses.map(|inverse| (inverse * ratio) as f32).collect();
        host.store(self.variance, &v).and_then(|()| host.write_values(self.factors, &factors))
    }
}
