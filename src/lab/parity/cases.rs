//! The sweep's table.

use itertools::Itertools;

use super::own_models;
use crate::inspect::{mix, parts};
use crate::lab::launch::RankConfig;
use crate::lab::model::{Entry, Model, Problem};
use crate::{
    Attention, DType, Error, Heads, Layout, Mode, Offload, Options, ProductKernel, QkClip, Result,
    Settings,
};

/// A way of making a problem from the sweep's model. Each has one right answer for all layouts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variation {
    Plain,
    /// Fewer experts than ranks, so that stacks are split on dimension 1 as well.
    TwoExperts,
    /// A model of its own, whose last shards are short or empty, beside a replicated stack.
    Uneven,
    /// A model of its own, with each kind of split.
    Splits,
    /// A model of its own, with a batch for each product kernel.
    Kernels,
    ClipGrouped,
    ClipLatent,
    Bf16,
    Bf16WithMasters,
}

/// How a row's run differs from the sweep's own settings.
#[derive(Clone, Copy)]
enum Execution {
    Unchanged,
    /// A chunk size and a warm-up.
    Chunks(usize, usize),
    WithMode(Mode),
    WithProduct(ProductKernel),
    Offloaded(Offload),
    /// The offload mode changes before each step.
    Switched,
    ResumedFrom(&'static str),
}

/// A name, a variation, an execution, and the layouts.
type Row = (&'static str, Variation, Execution, &'static [&'static str]);

const TABLE: [Row; 18] = {
    use Execution::*;
    use Variation::*;
    const EXPERTS: &[&str] =
        &["dp8", "fsdp8", "hsdp2x4", "fsdp8_ep8", "fsdp8_ep2", "fsdp8_ep4", "hsdp_ep2"];
    const MORE: &[&str] =
        &["single", "fsdp3", "fsdp7", "fsdp4_tp2", "hsdp2x2_tp2", "zero3", "zero8"];
    [
        ("experts", Plain, Chunks(2, 5), EXPERTS),
        ("2-experts", TwoExperts, Unchanged, &["fsdp8_ep2", "hsdp_ep2"]),
        ("uneven", Uneven, Chunks(1, 0), &["fsdp8"]),
        ("splits", Splits, Unchanged, &["single", "fsdp3", "fsdp2_tp2"]),
        ("stages", Plain, Unchanged, &["pp2_hsdp2x2"]),
        ("more", Plain, Unchanged, MORE),
        ("per-replica", Plain, WithMode(Mode::PerReplica), &["hsdp2x4"]),
        ("all-gather", Plain, WithMode(Mode::AllGather), &["fsdp8_ep2"]),
        ("qk-clip", ClipGrouped, Unchanged, &["fsdp3", "fsdp4_tp2"]),
        ("qk-clip-latent", ClipLatent, Unchanged, &["zero7"]),
        ("bf16", Bf16, Unchanged, &["fsdp8"]),
        ("bf16-masters", Bf16WithMasters, Unchanged, &["hsdp2x4"]),
        ("offload-all", Bf16WithMasters, Offloaded(Offload::All), &["fsdp4_tp2", "zero3"]),
        ("offload-switched", Bf16WithMasters, Switched, &["hsdp2x4"]),
        ("resume-offloaded", Bf16WithMasters, ResumedFrom("hsdp2x4"), &["fsdp3"]),
        ("offload-state", Plain, Offloaded(Offload::State), &["single", "fsdp8_ep2"]),
        ("resume", Plain, ResumedFrom("zero3"), &["fsdp8_ep2"]),
        ("resume-stages", Plain, ResumedFrom("pp2_hsdp2x2"), &["fsdp4_tp2"]),
    ]
};

/// Between them, these run each product kernel that a card has.
const KERNEL_ROWS: [Row; 3] = {
    use Execution::*;
    [
        ("kernels", Variation::Kernels, Unchanged, &["single"]),
        ("kernels-mma", Variation::Kernels, WithProduct(ProductKernel::Mma), &["single"]),
        ("kernels-simple", Variation::Kernels, WithProduct(ProductKernel::Simple), &["single"]),
    ]
};

#[derive(Clone, Debug)]
pub struct Case {
    /// `row/layout`.
    pub name: String,
    pub variation: Variation,
    pub layout: Layout,
    pub settings: Settings,
    /// Whether the offload mode changes before each step.
    pub switched: bool,
    /// The layout that takes the first half of the steps, with everything offloaded, and saves.
    pub resumed_from: Option<Layout>,
}

impl Case {
    /// The ranks that it needs.
    pub fn world_size(&self) -> usize {
        self.resumed_from.iter().map(Layout::world_size).fold(self.layout.world_size(), usize::max)
    }

    /// Keeps the cases that `wanted` names, in full or by row. `all` or an empty list keeps all.
    pub fn select(cases: &mut Vec<Self>, wanted: &[String]) -> Result<()> {
        let picks = |wanted: &String, case: &Self| {
            wanted == "all" || case.name == *wanted || case.name.starts_with(&format!("{wanted}/"))
        };
        if let Some(unknown) = wanted.iter().find(|one| !cases.iter().any(|case| picks(one, case)))
        {
            let names = Vec::from_iter(cases.iter().map(|case| case.name.as_str())).join(", ");
            return Err(Error::option("cases", format!("'{unknown}' is not among {names}")));
        }
        cases.retain(|case| wanted.is_empty() || wanted.iter().any(|one| picks(one, case)));
        Ok(())
    }

    /// Why the ranks that a launcher started cannot run this case, if they cannot.
    pub(crate) fn obstacle(&self, ranks: &RankConfig, has_scratch: bool) -> Option<String> {
        let (name, size, env) = (&self.name, self.world_size(), ranks.env.as_ref()?);
        if size > env.world_size {
            return Some(format!("{name} needs {size} ranks, but {} were started", env.world_size));
        }
        (self.resumed_from.is_some() && !has_scratch && !env.is_on_one_machine())
            .then(|| format!("{name} needs --scratch, a folder that all the machines share"))
    }
}

#[derive(Clone)]
pub struct Sweep {
    pub model: Model,
    pub options: Options,
    pub settings: Settings,
    pub steps: usize,
    pub seed: u64,
}

impl Sweep {
    /// The cases that apply to the model, and a note for each row that does not. A chunk size or
    /// a warm-up in the sweep's settings overrides a row's.
    pub fn table(&self) -> Result<(Vec<Case>, Vec<String>)> {
        self.cases(&TABLE, None)
    }

    /// As [`Self::table`], with these layouts in each row that has a mode, a type or a clip to check.
    pub fn table_under(&self, layouts: &[Layout]) -> Result<(Vec<Case>, Vec<String>)> {
        let applies = |row: &Row| match row {
            (_, Variation::Plain, Execution::Unchanged, _) => false,
            (_, variation, ..) => ![Variation::Uneven, Variation::Splits].contains(variation),
        };
        self.cases(&TABLE.into_iter().filter(applies).collect_vec(), Some(layouts))
    }

    /// The cases that make a GPU run each of its product kernels, unless one has been chosen.
    pub fn kernel_cases(&self) -> Result<Vec<Case>> {
        let rows = if self.settings.product == ProductKernel::Auto { KERNEL_ROWS.len() } else { 1 };
        Ok(self.cases(&KERNEL_ROWS[..rows], None)?.0)
    }

    fn cases(&self, rows: &[Row], given: Option<&[Layout]>) -> Result<(Vec<Case>, Vec<String>)> {
        let (mut cases, mut notes) = (Vec::new(), Vec::new());
        let has_stacks = self.model.has_stacks();
        for &(row, variation, execution, names) in rows {
            let lacks = match variation {
                Variation::TwoExperts => (!has_stacks).then_some("stacks of experts"),
                Variation::ClipGrouped | Variation::ClipLatent => {
                    self.attention(false).is_empty().then_some("query and key weights")
                }
                _ => None,
            };
            if let Some(lacks) = lacks {
                notes.push(format!("left out {row}: the model has no {lacks}"));
                continue;
            }
            let own = names.iter().map(|name| name.parse()).collect::<Result<Vec<Layout>>>()?;
            // With nothing to spread, a case must not be named as if it checked that.
            let layouts = given.unwrap_or(&own).iter().map(|layout| {
                layout.without_experts().filter(|_| !has_stacks).unwrap_or_else(|| layout.clone())
            });
            for layout in layouts.unique_by(Layout::to_string) {
                let name = format!("{row}/{layout}");
                let mut case = Case { name, variation, ..self.case(&layout) };
                let settings = &mut case.settings;
                match execution {
                    Execution::Unchanged => {}
                    Execution::Chunks(chunk_size, warmup) => {
                        settings.chunk_size.get_or_insert(chunk_size);
                        settings.warmup_step.get_or_insert(warmup);
                    }
                    Execution::WithMode(mode) => settings.mode = mode,
                    Execution::WithProduct(product) => settings.product = product,
                    Execution::Offloaded(offload) => settings.offload = offload,
                    Execution::Switched => case.switched = true,
                    Execution::ResumedFrom(first) => case.resumed_from = Some(first.parse()?),
                }
                cases.push(case);
            }
        }
        Ok((cases, notes))
    }

    /// The model as it is, under one layout.
    pub fn case(&self, layout: &Layout) -> Case {
        let (name, layout, settings) = (layout.to_string(), layout.clone(), self.settings.clone());
        let variation = Variation::Plain;
        Case { name, variation, layout, settings, switched: false, resumed_from: None }
    }

    pub fn problem(&self, variation: Variation) -> Result<Problem> {
        let (mut model, mut options) = (self.model.clone(), self.options.clone());
        match variation {
            Variation::TwoExperts => model = with_two_experts(model),
            Variation::Uneven => model = own_models::uneven()?,
            Variation::Splits => model = own_models::splits()?,
            Variation::Kernels => model = own_models::kernels(),
            Variation::Bf16 | Variation::Bf16WithMasters => {
                model = model.with_type(DType::Bf16);
                (options.momentum_type, options.master_weights) =
                    (DType::Bf16, variation == Variation::Bf16WithMasters);
            }
            Variation::Plain | Variation::ClipGrouped | Variation::ClipLatent => {}
        }
        let mut problem = Problem::random(model, &options, self.steps, self.seed);

        if matches!(variation, Variation::ClipGrouped | Variation::ClipLatent) {
            let layers = self.attention(variation == Variation::ClipLatent);
            // From 0 to 250, so that some heads are over the threshold and some are not.
            let mut logits = (self.seed..).map(|counter| (mix(counter) % 1000) as f32 / 4.0);
            for step in &mut problem.steps {
                let of_layer =
                    |layer: &Attention| logits.by_ref().take(layer.heads.query_heads()).collect();
                step.logits = Some(layers.iter().map(of_layer).collect());
            }
            problem.clip = Some(QkClip::new(layers));
        }
        Ok(problem)
    }

    /// Pairs query and key weights by name. Shapes do not give the real heads, so these are made up.
    fn attention(&self, latent: bool) -> Vec<Attention> {
        const PAIRS: [(&str, &str); 3] =
            [("wq", "wk"), ("q_proj", "k_proj"), ("q_b_proj", "kv_b_proj")];
        let weights = || {
            self.model.tensors.iter().filter(|entry| entry.shape.len() == 2 && entry.shape[0] >= 4)
        };
        let layer = |query: &Entry| {
            let (own, other) =
                PAIRS.into_iter().find(|(own, _)| parts(&query.name).contains(own))?;
            let key = weights().find(|key| key.name == query.name.replace(own, other))?;
            let (query_rows, key_rows) = (query.shape[0], key.shape[0]);
            let quarter = query_rows.min(key_rows) / 4;
            let heads = if latent {
                let [rotary_rows, value_rows] = [query_rows, key_rows].map(|it| it / 2 - quarter);
                Heads::Latent { heads: 2, plain_rows: quarter, rotary_rows, value_rows }
            } else {
                let rows = (query_rows / 4).min(key_rows / 2);
                Heads::Grouped { query_heads: 4, key_heads: 2, rows }
            };
            let [query, key] = [query, key].map(|entry| entry.name.as_str().into());
            Some(Attention { query, key, heads })
        };
        weights().filter_map(layer).collect()
    }
}

/// Cuts each stack, and each router that chooses among as many experts, to two.
fn with_two_experts(mut model: Model) -> Model {
    let is_stack = |entry: &Entry| entry.route.is_stack() && entry.shape.len() > 2;
    let counts: Vec<usize> =
        model.tensors.iter().filter(|entry| is_stack(entry)).map(|entry| entry.shape[0]).collect();
    for entry in &mut model.tensors {
        let is_router =
            parts(&entry.name).contains(&"gate") && !entry.route.cuts(0, entry.shape.len());
        let has_a_row_each = entry.shape.first().is_some_and(|rows| counts.contains(rows));
        if is_stack(entry) || (is_router && has_a_row_each) {
            entry.shape[0] = 2;
        }
    }
    model
}

#[test]
fn the_two_expert_variation_is_the_built_in_form() {
    let [eight, two] =
        ["llama4-debug", "llama4-debug-2-experts"].map(|name| Model::built_in(name).unwrap());
    assert_eq!(with_two_experts(eight), two);
}

#[test]
fn the_kernel_cases_take_every_product_kernel_on_an_h100() {
    use std::collections::BTreeSet;

    use crate::Sharding;
    use crate::inspect::*;
    use crate::lab::model::h100;

    let (model, options, settings) =
        (own_models::kernels(), Options::default(), Settings::default());
    let spec = |Entry { name, shape, route, .. }: &Entry| {
        let whole = Sharding::replicated(1).unwrap();
        TensorSpec::new(name, shape, DType::F32, route.clone(), whole, &options)
    };
    let tensors = &Vec::from_iter(model.tensors.iter().map(spec));
    let sweep = Sweep { model, options: options.clone(), settings, steps: 2, seed: 0 };
    let mut variants = Vec::new();
    for Case { settings, .. } in &sweep.kernel_cases().unwrap() {
        let (present, irregular, clip) = (&vec![true; tensors.len()], &[], &[]);
        let request = Request { tensors, present, irregular, clip, settings, world_size: 1 };
        let (plan, kernels) =
            (Schedule::new(request).unwrap().plan(0), KernelConfig::load(settings));
        let lowered = Lowering::new(h100::CARD, &kernels.unwrap()).lower(&plan).unwrap();
        variants.extend(lowered.launches.into_iter().map(|launch| launch.variant));
    }
    variants.retain(|variant| variant.product_kernel.is_some());
    let files = BTreeSet::from_iter(variants.iter().map(|variant| variant.name));
    assert_eq!(
        Vec::from_iter(files),
        ["product", "product_mma", "product_simple", "resident", "thin"]
    );
    for words in ["with passes", "on mixed shapes"] {
        assert!(variants.iter().any(|variant| variant.to_string().contains(words)), "{words}");
    }
}
