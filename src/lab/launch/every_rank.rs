//! Runs the caller's own work on every rank, where a [`Problem`](crate::lab::Problem) cannot describe it.

use std::sync::Arc;

use super::runner::RankRunner;
use super::threads::on_each_rank;
use super::worker::device_of_rank;
use crate::transport::{Local, Transport};
use crate::{Device, Result};

impl RankRunner {
    /// Gives each rank a device and a transport to all the others. Returns rank 0's result if ranks
    /// are threads, and else this process's own. `ranks` must be the number of processes, if any.
    pub(crate) fn on_every_rank<T: Send>(
        &self,
        ranks: usize,
        work: impl Fn(&Device, Arc<dyn Transport>) -> Result<T> + Sync,
    ) -> Result<T> {
        if let Some(process) = self.process.as_ref().filter(|_| ranks > 1) {
            // Rank 0 may still be busy with an earlier result, and this wait has no time limit.
            process.broadcast(())?;
            let device = device_of_rank(&self.device, process.rank())?;
            let transport = process.connect(&device, 0..ranks);
            return transport.and_then(|all| work(&device, all)).map_err(|it| process.explain(it));
        }
        let results = on_each_rank(Local::group(ranks, self.time_limit), |rank, transport| {
            let transport = Arc::new(transport);
            device_of_rank(&self.device, rank)
                .and_then(|device| work(&device, transport.clone()))
                .inspect_err(|error| transport.abort(&format!("rank {rank} failed: {error}")))
        });
        results.map(|mut all| all.swap_remove(0))
    }
}
