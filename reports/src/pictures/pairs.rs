//! Which record after a change belongs with which record before it.

use std::collections::HashSet;

use crate::{
    Records,
    records::{Entry, grouped},
    schema::{Build, Job},
};

/// One thing measured, before and after. At least one side is there.
#[derive(Clone, Copy)]
pub struct Pair<'a>(pub [Option<&'a Entry<'a, Job>>; 2]);

impl<'a> Pair<'a> {
    pub fn jobs(self) -> impl Iterator<Item = &'a Job> {
        self.0.into_iter().flatten().map(|entry| &entry.record.job)
    }

    pub fn both(self) -> Option<[&'a Job; 2]> {
        Some([&self.0[0]?.record.job, &self.0[1]?.record.job])
    }

    /// Without a kernel's build, which is the very thing that may have changed.
    pub fn identity(self) -> Vec<String> {
        let words = |job: &Job| {
            let mut identity = job.identity();
            identity.truncate(identity.len() - usize::from(matches!(job, Job::Kernel(_))));
            identity
        };
        self.jobs().next().map(words).unwrap_or_default()
    }
}

/// The records of `job` that stand for one side.
///
/// A check of edited kernels also records the shipped ones, as its own baseline. The side is about
/// the edit, so those are left out.
pub fn side<'a>(records: &'a Records, job: &str) -> Vec<Entry<'a, Job>> {
    let workload = |entry: &Entry<'a, Job>, build| match &entry.record.job {
        Job::Kernel(kernel) if kernel.build == build => Some(&kernel.workload),
        _ => None,
    };
    let mut entries = records.select(|it| (it.name() == job).then_some(it));
    let edited: HashSet<_> = entries.iter().filter_map(|it| workload(it, Build::Edited)).collect();
    entries.retain(|it| workload(it, Build::Shipped).is_none_or(|name| !edited.contains(name)));
    entries
}

/// Matches by identity. Whatever has no match comes last.
pub fn pair_up<'a>([before, after]: &'a [Vec<Entry<'a, Job>>; 2]) -> Vec<Pair<'a>> {
    let alone = before.iter().map(|it| Pair([Some(it), None]));
    let alone = alone.chain(after.iter().map(|it| Pair([None, Some(it)])));
    let join = |same: Vec<Pair<'a>>| Pair([0, 1].map(|side| same.iter().find_map(|it| it.0[side])));
    let mut pairs = Vec::from_iter(grouped(alone, |pair| pair.identity()).into_iter().map(join));
    pairs.sort_by_key(|pair| pair.both().is_none());
    pairs
}
