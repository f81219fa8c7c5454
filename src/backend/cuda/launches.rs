//! A plan made ready for a GPU: each operation's kernel and grid, with their tables on the device.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use super::elementwise::Items;
use super::{cache, product};
use crate::device::driver::{Function, Gpu, Grid};
use crate::kernel::EXCHANGE_MULTIPROCESSORS;
use crate::kernel::{Elementwise, LANES, Tile, Variant};
use crate::plan::{Plan, Queue, Work};
use crate::{Device, Memory, ProductKernel, Result};

#[derive(Clone, Copy)]
pub(super) struct Launch {
    pub variant: Variant,
    pub grid: Grid,
    /// The word of the tables where its items or tiles start.
    table: usize,
    pub items: usize,
}

pub(crate) struct Launches {
    pub(super) guard: Option<Launch>,
    /// For each operation. An exchange has none.
    pub(super) ops: Vec<Option<Launch>>,
    pub(super) functions: HashMap<Variant, Function>,
    /// Not beside exchanges: blocks that start early would wait on the multiprocessors left for those.
    pub(super) starts_early: bool,
    tables: Memory,
}

impl Launches {
    pub(super) fn new(
        plan: &Plan,
        kernel: ProductKernel,
        device: &Device,
        gpu: &Gpu,
    ) -> Result<Self> {
        let exchanges = plan.ops.iter().any(|op| op.queue() == Queue::Exchange);
        let multiprocessors = gpu
            .multiprocessors
            .saturating_sub(if exchanges { EXCHANGE_MULTIPROCESSORS } else { 0 })
            .max(1);
        let mut tables = Tables::default();
        let guard = (!plan.guard.is_empty()).then(|| tables.elementwise(Items::guard(&plan.guard)));

        // An iteration repeats a few shapes of product many times, and they share their tiles.
        let mut tilings = HashMap::new();
        let mut ops = Vec::new();
        for op in &plan.ops {
            ops.push(match &op.work {
                Work::Product(product) => {
                    let shape = product.shape();
                    let (tile, grid, table) = *match tilings.entry(shape) {
                        Entry::Occupied(entry) => entry.into_mut(),
                        Entry::Vacant(entry) => entry.insert(
                            match product::choose(kernel, shape, gpu, multiprocessors)? {
                                None => (None, product::simple_grid(shape), 0),
                                Some(tile) => {
                                    let (blocks, tiles) = tile.table(shape, multiprocessors);
                                    (
                                        Some(tile),
                                        Grid { blocks, threads: tile.threads() },
                                        tables.tiles(&tiles),
                                    )
                                }
                            },
                        ),
                    };
                    let variant =
                        Variant::Product { form: product.form, operand: product.operand, tile };
                    Some(Launch { variant, grid, table, items: 0 })
                }
                Work::Norms(norms) => {
                    let grid = Grid { blocks: norms.matrices, threads: LANES };
                    Some(Launch {
                        variant: Variant::Elementwise(Elementwise::Norms),
                        grid,
                        table: 0,
                        items: 0,
                    })
                }
                work => Items::of(work).map(|items| tables.elementwise(items)),
            });
        }

        let functions = cache::load(
            gpu,
            ops.iter().flatten().chain(&guard).map(|launch| launch.variant).collect(),
        )?;
        let bytes: &[u8] = bytemuck::cast_slice(&tables.0);
        let tables = device.allocate(bytes.len())?;
        device.write(&tables, 0, bytes)?;
        Ok(Self { guard, ops, functions, starts_early: !exchanges, tables })
    }

    pub(super) fn table_address(&self, launch: &Launch) -> u64 {
        self.tables.address() + (launch.table * size_of::<u64>()) as u64
    }

    pub fn table_bytes(&self) -> usize {
        self.tables.len()
    }

    pub fn product_kernels(&self) -> Vec<String> {
        let names = self.functions.keys().filter_map(|variant| match variant {
            Variant::Product { tile: Some(tile), .. } => Some(format!("wgmma {tile}")),
            Variant::Product { tile: None, .. } => Some("mma.sync (simple)".into()),
            Variant::Elementwise(_) => None,
        });
        names.collect::<BTreeSet<_>>().into_iter().collect()
    }
}

#[derive(Default)]
struct Tables(Vec<u64>);

impl Tables {
    fn elementwise(&mut self, items: Items) -> Launch {
        let (table, grid) = (self.0.len(), Grid { blocks: items.blocks, threads: LANES });
        self.0.extend(items.words);
        Launch { variant: Variant::Elementwise(items.kernel), grid, table, items: items.count }
    }

    fn tiles(&mut self, tiles: &[Tile]) -> usize {
        // The kernel reads a tile with one 16-byte load.
        let table = self.0.len().next_multiple_of(2);
        self.0.resize(table, 0);
        self.0.extend(bytemuck::pod_collect_to_vec::<_, u64>(tiles));
        table
    }
}
