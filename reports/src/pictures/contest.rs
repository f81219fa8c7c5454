//! Everyone's records of one workload, and how orthostep did among them.

use super::workloads::SHAPES;
use crate::{
    drawing::{
        bars::Cell,
        units::{ratio, significant},
    },
    schema::Timing,
};

pub const CUBLAS: &str = "cuBLAS, products only";

pub struct Contest<'a> {
    pub ours: Option<&'a Timing>,
    /// Fastest first.
    pub peers: Vec<&'a Timing>,
    /// The name and time to beat.
    pub rival: Option<(&'a str, f64)>,
    /// Matrices, rows and columns.
    pub shape: Option<[usize; 3]>,
}

impl<'a> Contest<'a> {
    /// Of one record or more. The rival is the fastest peer.
    pub fn new(mut peers: Vec<&'a Timing>) -> Self {
        let shape = peers.iter().find_map(|it| it.shape).map(|shape| shape.map(|side| side.0));
        let ours = peers.iter().position(|it| it.is_ours()).map(|place| peers.remove(place));
        peers.sort_by(|a, b| a.ms.0.total_cmp(&b.ms.0));
        let rival = peers.first().map(|it| (it.peer.as_str(), it.ms.0));
        Self { ours, peers, rival, shape }
    }

    /// Takes the benchmark's shape of this name if no record gave one. Returns whether it did.
    pub fn look_up_shape(&mut self) -> bool {
        let known = SHAPES.iter().find(|it| self.shape.is_none() && it.0 == self.first().workload);
        self.shape = self.shape.or(known.map(|it| it.1));
        known.is_some()
    }

    /// Ours if there is one, and else the fastest.
    pub fn first(&self) -> &'a Timing {
        self.ours.unwrap_or_else(|| self.peers[0])
    }

    pub fn everyone(&self) -> impl Iterator<Item = &'a Timing> {
        self.ours.into_iter().chain(self.peers.iter().copied())
    }

    pub fn speed_up(&self) -> Option<f64> {
        ratio(self.rival?.1, self.ours?.ms.0).filter(|&it| it > 0.0)
    }

    pub fn floor_ms(&self) -> Option<f64> {
        self.everyone().find_map(|it| it.floor_ms).map(|floor| floor.0)
    }

    /// Where cuBLAS ran as a peer, a second time for nearly the same work would add nothing.
    pub fn cublas_ms(&self) -> Option<f64> {
        let is_peer = self.peers.iter().any(|it| it.peer == "cublas");
        self.first().cublas_ms.filter(|_| !is_peer).map(|ms| ms.0)
    }

    pub fn size(&self) -> Option<String> {
        self.shape.map(|[matrices, rows, columns]| format!("{matrices} of {rows} × {columns}"))
    }
}

/// Whether anyone's record `has` something.
pub fn any(contests: &[Contest], has: fn(&Timing) -> bool) -> bool {
    contests.iter().flat_map(Contest::everyone).any(has)
}

pub fn error_cell(timing: Option<&Timing>) -> Cell {
    match timing.and_then(|it| it.error) {
        None => Cell::default(),
        Some(None) => Cell::default().verdict("NOT FINITE", false),
        Some(Some(error)) => Cell::default().remark(significant(error.0, 2)),
    }
}

pub fn batches_cell(timing: Option<&Timing>) -> Cell {
    match timing.and_then(|it| it.same_in_batches) {
        None => Cell::default(),
        Some(same) => Cell::default().verdict(if same { "same bits" } else { "OTHER BITS" }, same),
    }
}
