//! From a plan's operations to kernel launches, and the lists that they read. This needs only a
//! card's description, so a forecast can do it too.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::chain::Chain;
use super::elementwise::Items;
use crate::kernel::{
    Card, EXCHANGE_MULTIPROCESSORS, Elementwise, Kit, MAX_PRODUCTS, ProductShape, Strategy, Tile,
    TileShape, Variant,
};
use crate::plan::{Op, Plan, Product, Queue, Work};
use crate::{Result, lock};

/// What a launch loses when its code is not that of the one before.
const CHANGE_CYCLES: usize = 2600;

pub(crate) struct Launch {
    pub variant: Variant,
    /// The operations that it stands for.
    pub ops: Range<usize>,
    pub(super) blocks: usize,
    /// The word of the tables where its items start, and their number.
    pub(super) items: (usize, usize),
    pub(super) chain: Option<Box<Chain>>,
}

impl Launch {
    fn new(variant: Variant, ops: Range<usize>, blocks: usize) -> Self {
        Self { variant, ops, blocks, items: (0, 0), chain: None }
    }
}

/// What decides a list of tiles. The last is the height of a band.
type ListKey = (TileShape, ProductShape, usize);

/// Remembers its estimates and lists, since the plans of a model's ranks repeat a few shapes.
pub(crate) struct Lowering<'a> {
    card: Card,
    kit: &'a Kit,
    cycles: Mutex<HashMap<(ProductShape, usize, TileShape), usize>>,
    tiles: Mutex<HashMap<ListKey, Arc<[Tile]>>>,
}

#[derive(Default)]
pub(crate) struct Lowered {
    pub guard: Option<Launch>,
    /// In the plan's order. An operation that only moves bytes has none.
    pub launches: Vec<Launch>,
    /// The tables: items and tiles, then the counters, then any spare bytes.
    pub words: Vec<u64>,
    pub(super) counters: usize,
    pub(super) spare: usize,
    /// Where each list of tiles is, and its length.
    lists: HashMap<ListKey, (usize, usize)>,
}

impl<'a> Lowering<'a> {
    pub fn new(card: Card, kit: &'a Kit) -> Self {
        Self { card, kit, cycles: Mutex::default(), tiles: Mutex::default() }
    }

    pub fn lower(&self, plan: &Plan) -> Result<Lowered> {
        let spared = if plan.uses(Queue::Exchange) { EXCHANGE_MULTIPROCESSORS } else { 0 };
        let card = Card {
            multiprocessors: self.card.multiprocessors.saturating_sub(spared).max(1),
            ..self.card
        };
        let (mut lowered, mut next, mut counters) = (Lowered::default(), 0, 1);
        lowered.guard =
            (!plan.guard.is_empty()).then(|| lowered.elementwise(Items::guard(&plan.guard), 0..0));

        while let Some(op) = plan.ops.get(next) {
            let normalises = matches!(op.work, Work::Normalise { .. });
            let first = next + usize::from(normalises);
            let products: Vec<&Product> = plan.ops[first..].iter().map_while(Op::product).collect();
            let mut own = Some(next..next + 1).filter(|_| normalises || products.is_empty());
            let mut launches = Vec::new();
            if let Some(product) = products.first() {
                launches = self.iteration(&mut lowered, card, &products, first, &op.work)?;
                own = own.filter(|own| launches.iter().all(|launch| launch.ops.start > own.start));
                counters = counters.max(1 + product.batch);
            }
            let launch = own.and_then(|ops| match &op.work {
                Work::Norms(norms) => {
                    Some(Launch::new(Variant::Elementwise(Elementwise::Norms), ops, norms.matrices))
                }
                work => Items::of(work).map(|items| lowered.elementwise(items, ops)),
            });
            lowered.launches.extend(launch.into_iter().chain(launches));
            next = (first + products.len()).max(next + 1);
        }

        // On lines of their own, as they are polled.
        lowered.counters = lowered.words.len().next_multiple_of(16);
        lowered.spare = (lowered.counters + counters.div_ceil(2)).next_multiple_of(16);
        lowered.words.resize(lowered.spare + self.kit.launching.scratch_bytes.div_ceil(8), 0);
        Ok(lowered)
    }

    /// The launches of one batch's products, which are the operations from `first` on. The first
    /// launch may also stand for the work `before` them.
    fn iteration(
        &self,
        lowered: &mut Lowered,
        card: Card,
        products: &[&Product],
        first: usize,
        before: &Work,
    ) -> Result<Vec<Launch>> {
        let (batch, operand) = (products[0].batch_shape(), products[0].operand);
        let choice = self.kit.choice(batch);
        let most_blocks =
            |resident: usize| choice.blocks.unwrap_or(resident * card.multiprocessors);
        let mut tiled = |products: &[&Product],
                         first: usize,
                         shape: TileShape,
                         window: usize,
                         folded| {
            let lists: Vec<_> = products
                .iter()
                .map(|product| self.list(lowered, shape, product.shape(), choice.band_rows()))
                .collect();
            let tiles = batch.batch * lists.iter().map(|list| list.1).max().unwrap_or(0);
            let blocks =
                tiles.min(most_blocks(shape.resident()) / shape.cluster).max(1) * shape.cluster;
            let launch =
                Launch::new(Variant::Tiled(shape, operand), first..first + products.len(), blocks);
            Launch { chain: Some(Chain::tiled(products, &lists, window, folded).into()), ..launch }
        };

        match choice.strategy(batch, products.len(), card, self.kit.launching.extra_shared_bytes)? {
            Strategy::Simple => {
                let launch = |(&product, op): (&&Product, usize)| {
                    let ProductShape { batch, rows, columns, .. } = product.shape();
                    let blocks = batch * rows.div_ceil(64) * columns.div_ceil(64);
                    let launch =
                        Launch::new(Variant::Simple(product.form, operand), op..op + 1, blocks);
                    Launch { chain: Some(Chain::tiled(&[product], &[], 0, false).into()), ..launch }
                };
                Ok(products.iter().zip(first..).map(launch).collect())
            }
            Strategy::Resident(shape) => {
                let normalised = match *before {
                    Work::Normalise { sources, factors, .. } => {
                        sources.map(|sources| (sources, factors))
                    }
                    _ => None,
                };
                let ops = first - usize::from(normalised.is_some())..first + products.len();
                let launch = Launch::new(
                    Variant::Resident(shape, operand),
                    ops,
                    batch.batch.min(most_blocks(shape.resident())),
                );
                Ok(vec![Launch {
                    chain: Some(Chain::resident(products, normalised).into()),
                    ..launch
                }])
            }
            Strategy::Chained { shape, window } => {
                let chains = products.chunks(MAX_PRODUCTS).zip((first..).step_by(MAX_PRODUCTS));
                Ok(chains
                    .map(|(products, first)| {
                        tiled(products, first, shape, window, shape.can_fold())
                    })
                    .collect())
            }
            Strategy::Separate(shapes) => {
                let launches = products.iter().zip(first..).zip(self.best(products, card, &shapes));
                Ok(launches
                    .map(|((&product, op), shape)| tiled(&[product], op, shape, batch.batch, false))
                    .collect())
            }
        }
    }

    /// Where a product's tiles are in the tables, and how many. A tile is one word.
    fn list(
        &self,
        Lowered { lists, words, .. }: &mut Lowered,
        shape: TileShape,
        product: ProductShape,
        band_rows: usize,
    ) -> (usize, usize) {
        // The batch makes no difference.
        let key = (shape, ProductShape { batch: 0, ..product }, band_rows);
        *lists.entry(key).or_insert_with(|| {
            let tiles = remembered(&self.tiles, key, || shape.tiles(product, band_rows).into());
            let start = words.len();
            words.extend(tiles.iter().map(|&tile| bytemuck::must_cast::<Tile, u64>(tile)));
            (start, tiles.len())
        })
    }

    /// For each product: its own best shape, or one for all where changing kernels would cost more.
    fn best(&self, products: &[&Product], card: Card, shapes: &[TileShape]) -> Vec<TileShape> {
        let cycles = |product: &Product, shape: TileShape| {
            let key = (product.shape(), card.multiprocessors, shape);
            remembered(&self.cycles, key, || shape.finish_cycles(key.0, key.1))
        };
        let own_best =
            |product: &&Product| shapes.iter().copied().min_by_key(|&shape| cycles(product, shape));
        let mixed: Vec<TileShape> = products.iter().filter_map(own_best).collect();
        let total = |chosen: &Vec<TileShape>| {
            let changes = chosen.windows(2).filter(|pair| pair[0] != pair[1]).count();
            products
                .iter()
                .zip(chosen)
                .map(|(product, &shape)| cycles(product, shape))
                .sum::<usize>()
                + changes * CHANGE_CYCLES
        };
        shapes
            .iter()
            .map(|&shape| vec![shape; products.len()])
            .chain([mixed])
            .min_by_key(total)
            .unwrap_or_default()
    }
}

impl Lowered {
    pub fn all(&self) -> impl Iterator<Item = &Launch> {
        self.guard.iter().chain(&self.launches)
    }

    fn elementwise(&mut self, items: Items, ops: Range<usize>) -> Launch {
        let launch = Launch::new(Variant::Elementwise(items.kernel), ops, items.blocks);
        let start = self.words.len();
        self.words.extend(items.words);
        Launch { items: (start, items.count), ..launch }
    }
}

/// The lock is not held while a value is made, as ranks are lowered side by side.
fn remembered<K: Hash + Eq, V: Clone>(
    known: &Mutex<HashMap<K, V>>,
    key: K,
    make: impl FnOnce() -> V,
) -> V {
    if let Some(value) = lock(known).get(&key) {
        return value.clone();
    }
    let value = make();
    lock(known).insert(key, value.clone());
    value
}
