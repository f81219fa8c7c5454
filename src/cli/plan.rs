//! `orthostep plan`

use clap::Args;
use indexmap::IndexMap;
use serde_json::{Value, json};

use super::flags::{StepFlags, parse};
use super::limits::require_layout;
use super::output::{Output, SUCCESS, count, note};
use super::progress::Progress;
use super::table::{Row, mib};
use crate::inspect::require;
use crate::lab::model::forecast::{RankForecast, Setup};
use crate::lab::model::{Entry, Model, TensorPlace, h100};
use crate::{Block, DType, Layout, Offload, Result, Route};

/// Blocks are shown for this many ranks of each stage, unless others are asked for.
const RANKS_SHOWN: usize = 8;

#[derive(Args)]
pub(super) struct Plan {
    /// A built-in model, a JSON manifest, a safetensors file or a model's folder (headers only)
    #[arg(long)]
    model: String,
    /// How tensors are spread over ranks, such as fsdp8 or pp2_hsdp2x4_ep2
    #[arg(long, default_value = "single", value_parser = parse::<Layout>)]
    layout: Layout,
    /// Show these ranks' blocks [default: the first 8 of each stage]
    #[arg(long, value_name = "R,R", value_delimiter = ',')]
    ranks: Vec<usize>,
    /// f32 or bf16, in place of the model's own types
    #[arg(long, value_name = "TYPE", value_parser = parse::<DType>)]
    weight_type: Option<DType>,
    /// Those of the Hopper card to forecast for. They decide only the size of its launch tables
    #[arg(long, value_name = "N", default_value_t = h100::MULTIPROCESSORS as u16, value_parser = clap::value_parser!(u16).range(1..))]
    multiprocessors: u16,
    #[command(flatten)]
    step: StepFlags,
}

impl Plan {
    pub fn run(&self, output: Output) -> Result<u8> {
        let (options, settings, layout) =
            (self.step.options.options()?, self.step.settings()?, &self.layout);
        let model = self.step.options.model(&self.model, self.weight_type)?;
        let wanted = format!("below {}", layout.world_size());
        for &rank in &self.ranks {
            require("ranks", rank, rank < layout.world_size(), &wanted)?;
        }
        require_layout(&model, layout)?;
        let progress =
            Progress::doing(format!("planning for {}", count(layout.world_size(), "rank")));
        let setup = Setup { model: &model, layout, options: &[options], settings: &settings };
        let modes = setup.totals_by_offload(self.multiprocessors.into())?;
        drop(progress);

        let sizes = [(model.tensors.len(), "tensor"), (model.parameters(), "parameter")];
        let sizes = [sizes[0], sizes[1], (layout.world_size(), "rank")].map(|(n, of)| count(n, of));
        output.text(format!("{} under {layout}: {}\n", self.model, sizes.join(", ")));
        self.print_tensors(&model, output)?;
        print_totals(&modes, settings.offload, output);
        print_modes(&modes, output);
        let totals = &modes[settings.offload as usize];
        let most = totals.iter().map(|rank| rank.ledger.workspace_bytes()).max().unwrap_or(0);
        if most > settings.workspace_bytes {
            let cause =
                "a single matrix needs it, or the chunk size and warm-up that were given do";
            let most = mib(most);
            note(format!("the workspace reaches {most} MiB, which is over its budget: {cause}"));
        }
        Ok(SUCCESS)
    }

    /// In text, tensors that differ only in their numbers share a line.
    fn print_tensors(&self, model: &Model, output: Output) -> Result<()> {
        let placed = model.place(&self.layout)?;
        let mut lines = IndexMap::new();
        for (entry, placed) in model.tensors.iter().zip(&placed) {
            if output.json {
                let blocks = self.blocks(entry, placed)?;
                output.record(&json!({
                    "tensor": entry.name,
                    "shape": entry.shape,
                    "type": entry.dtype,
                    "route": entry.route.to_string(),
                    "reason": entry.reason,
                    "stage": placed.stage,
                    "sharding": placed.sharding.to_string(),
                    "blocks": blocks.iter().map(block_record).collect::<Vec<_>>(),
                }));
            }
            let key = (entry.pattern(), &entry.shape, &entry.route, placed.stage, &placed.sharding);
            lines.entry(key).or_insert((entry, placed, 0)).2 += 1;
        }

        let (mut routes, mut blocks) = (Vec::new(), Vec::new());
        for (entry, placed, copies) in lines.into_values() {
            let name = if copies > 1 { entry.pattern() } else { entry.name.clone() };
            let route = match &entry.route {
                Route::AdamW => "AdamW".into(),
                muon => format!("Muon {muon}"),
            };
            let row = Row::default()
                .text("tensor", &name)
                .number("count", copies)
                .text("shape", format!("{:?}", entry.shape))
                .text("goes to", route)
                .text("because", entry.reason);
            routes.push(row);
            let own = self.blocks(entry, placed)?;
            let own = Vec::from_iter(own.iter().map(|(rank, block)| format!("{rank}: {block}")));
            let TensorPlace { stage, sharding } = placed;
            blocks.push(format!("{name} (stage {stage}; {sharding})\n  {}", own.join("  ")));
        }
        output.table(routes);
        if self.layout.world_size() > 1 {
            output
                .text(format!("\nBlocks, by rank (--ranks shows others):\n{}", blocks.join("\n")));
        }
        Ok(())
    }

    fn blocks(&self, entry: &Entry, place: &TensorPlace) -> Result<Vec<(usize, Block)>> {
        let size = self.layout.stage_size();
        let shown = |rank: &usize| match self.ranks[..] {
            [] => rank % size < RANKS_SHOWN,
            _ => self.ranks.contains(rank),
        };
        let block = |rank| Ok((rank, place.sharding.block(&entry.shape, rank % size)?));
        (place.stage * size..(place.stage + 1) * size).filter(shown).map(block).collect()
    }
}

fn block_record((rank, block): &(usize, Block)) -> Value {
    match block {
        Block::Box(ranges) => {
            json!({"rank": rank, "ranges": ranges.iter().map(|range| [range.start, range.end]).collect::<Vec<_>>()})
        }
        Block::Flat { elements, .. } => {
            json!({"rank": rank, "flat": [elements.start, elements.end]})
        }
    }
}

/// `modes` has every rank under each offload mode.
fn print_totals(modes: &[Vec<RankForecast>], offload: Offload, output: Output) {
    let totals = &modes[offload as usize];
    let row = |rank: &RankForecast| {
        let mut record = json!(rank);
        record["offload"] = json!(offload);
        for (mode, ranks) in Offload::ALL.iter().zip(modes) {
            let ledger = ranks[rank.rank].ledger;
            record["modes"][mode.name()] = json!({"device_bytes": ledger.device_bytes(), "driver_bytes": ledger.driver_bytes(), "pinned_bytes": ledger.pinned_bytes});
        }
        output.record(&record);
        Row::default()
            .number("rank", rank.rank)
            .number("stage", rank.stage)
            .number("matrices", rank.matrices)
            .fixed("GFLOP", rank.flops / 1e9, 3)
            .number("exchanges", rank.exchanges)
            .mib("sent", rank.sent_bytes)
            .mib("received", rank.received_bytes)
            .mib("weights", rank.weight_bytes)
            .mib("state", rank.ledger.state_bytes)
            .mib("workspace", rank.ledger.workspace_bytes())
            .mib("staging", rank.ledger.staging_bytes)
            .mib("pinned", rank.ledger.pinned_bytes)
    };
    output.text(format!("\nForecast for one step with offload {offload}, in MiB where not said:"));
    output.table(totals.iter().map(row));

    let flops = totals.iter().map(|rank| rank.flops);
    let (busiest, mean) =
        (flops.clone().fold(0.0, f64::max), flops.sum::<f64>() / totals.len() as f64);
    if totals.len() > 1 && mean > 0.0 {
        output.text(format!("The busiest rank has {:.3} times the mean cost.", busiest / mean));
    }
}

fn print_modes(modes: &[Vec<RankForecast>], output: Output) {
    output.text("\nForecast of the optimizer's own memory in each mode, with the driver's page tables, in MiB:");
    output.table(Offload::ALL.iter().zip(modes).map(|(mode, ranks)| {
        let device = ranks.iter().map(|rank| rank.ledger.driver_bytes());
        let pinned = ranks.iter().map(|rank| rank.ledger.pinned_bytes);
        Row::default()
            .text("offload", mode)
            .mib("device, fullest rank", device.max().unwrap_or(0))
            .mib("pinned, fullest rank", pinned.clone().max().unwrap_or(0))
            .mib("pinned, all ranks", pinned.sum())
    }));
}
