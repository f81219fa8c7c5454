//! A plan made ready for a GPU: each operation's kernel and grid, with their tables on the device.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use super::cache;
use super::elementwise::Items;
use super::tiling::Tiler;
use crate::device::driver::{Function, Gpu, Grid};
use crate::kernel::{EXCHANGE_MULTIPROCESSORS, Elementwise, LANES, Tile, Variant};
use crate::plan::{Plan, Queue, Work};
use crate::{Device, Memory, Result};

#[derive(Clone, Copy)]
pub(super) struct Launch {
    pub variant: Variant,
    pub grid: Grid,
    /// The word of the tables where its items or tiles start.
    table: usize,
    pub items: usize,
    /// Whether it may start while the kernel before it is still finishing.
    pub starts_early: bool,
}

pub(crate) struct Launches {
    pub(super) guard: Option<Launch>,
    /// For each operation. One that only moves bytes has none.
    pub(super) ops: Vec<Option<Launch>>,
    /// For each operation, whether another stream waits for it.
    pub(super) awaited: Vec<bool>,
    pub(super) functions: HashMap<Variant, Function>,
    tables: Memory,
}

impl Launches {
    pub(super) fn new(plan: &Plan, tiler: &Tiler, device: &Device, gpu: &Gpu) -> Result<Self> {
        let Tables { words, guard, mut ops } = Tables::new(plan, tiler)?;
        let mut awaited = vec![false; plan.ops.len()];
        plan.ops.iter().flat_map(|op| &op.waits).for_each(|&wait| awaited[wait] = true);
        // Blocks that start early would sit on the multiprocessors that are left for exchanges. Nor
        // does a kernel overtake an event, which is there for another stream's copy.
        let (exchanges, mut after_event) = (plan.uses(Queue::Exchange), false);
        for ((op, launch), &awaited) in plan.ops.iter().zip(&mut ops).zip(&awaited) {
            if let Some(launch) = launch {
                launch.starts_early = !exchanges && !after_event && op.waits.is_empty();
                after_event = awaited;
            }
        }

        let functions = cache::load(
            gpu,
            ops.iter().flatten().chain(&guard).map(|launch| launch.variant).collect(),
        )?;
        let bytes: &[u8] = bytemuck::cast_slice(&words);
        let tables = device.allocate(bytes.len())?;
        device.write(&tables, 0, bytes)?;
        Ok(Self { guard, ops, awaited, functions, tables })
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

/// The launches, and the lists that they read, on the host.
#[derive(Default)]
pub(super) struct Tables {
    pub words: Vec<u64>,
    guard: Option<Launch>,
    ops: Vec<Option<Launch>>,
}

impl Tables {
    pub fn new(plan: &Plan, tiler: &Tiler) -> Result<Self> {
        let spared = if plan.uses(Queue::Exchange) { EXCHANGE_MULTIPROCESSORS } else { 0 };
        let multiprocessors = tiler.card.multiprocessors.saturating_sub(spared).max(1);
        let mut tables = Self::default();
        tables.guard =
            (!plan.guard.is_empty()).then(|| tables.elementwise(Items::guard(&plan.guard)));

        // An iteration repeats a few shapes of product many times, and they share their tiles.
        let mut placed = HashMap::new();
        for op in &plan.ops {
            let launch = match &op.work {
                Work::Product(product) => {
                    let (tile, grid, table) = *match placed.entry(product.shape()) {
                        Entry::Occupied(entry) => entry.into_mut(),
                        Entry::Vacant(entry) => {
                            let tiling = tiler.tiling(product.shape(), multiprocessors)?;
                            entry.insert((tiling.shape, tiling.grid, tables.tiles(&tiling.tiles)))
                        }
                    };
                    let variant =
                        Variant::Product { form: product.form, operand: product.operand, tile };
                    Some(Launch { table, ..Launch::new(variant, grid) })
                }
                Work::Norms(norms) => {
                    let grid = Grid { blocks: norms.matrices, threads: LANES };
                    Some(Launch::new(Variant::Elementwise(Elementwise::Norms), grid))
                }
                work => Items::of(work).map(|items| tables.elementwise(items)),
            };
            tables.ops.push(launch);
        }
        Ok(tables)
    }

    fn elementwise(&mut self, items: Items) -> Launch {
        let (table, grid) = (self.words.len(), Grid { blocks: items.blocks, threads: LANES });
        self.words.extend(items.words);
        Launch {
            table,
            items: items.count,
            ..Launch::new(Variant::Elementwise(items.kernel), grid)
        }
    }

    fn tiles(&mut self, tiles: &[Tile]) -> usize {
        // The kernel reads a tile with one 16-byte load.
        let table = self.words.len().next_multiple_of(2);
        self.words.resize(table, 0);
        self.words.extend(bytemuck::pod_collect_to_vec::<_, u64>(tiles));
        table
    }
}

impl Launch {
    fn new(variant: Variant, grid: Grid) -> Self {
        Self { variant, grid, table: 0, items: 0, starts_early: false }
    }
}
