//! `orthostep plan`

use std::collections::HashMap;

use clap::Args;
use serde_json::{Value, json};

use super::SUCCESS;
use super::flags::{OptionFlags, PipelineFlags, parse};
use super::output::{Output, count, mib, note};
use crate::lab::forecast::{H100_MULTIPROCESSORS, Setup, Totals};
use crate::lab::{Entry, Model};
use crate::options::require;
use crate::{Block, DType, Layout, Offload, Result, Settings, Sharding};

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
    #[arg(long, value_name = "N", default_value_t = H100_MULTIPROCESSORS as u16, value_parser = clap::value_parser!(u16).range(1..))]
    multiprocessors: u16,
    #[command(flatten)]
    options: OptionFlags,
    #[command(flatten)]
    pipeline: PipelineFlags,
}

impl Plan {
    pub fn run(&self, output: Output) -> Result<u8> {
        let (options, settings, layout) =
            (self.options.options()?, self.pipeline.settings()?, &self.layout);
        let mut model = Model::load(&self.model)?.routed(&self.options.routing())?;
        if let Some(dtype) = self.weight_type {
            require("weight type", dtype, dtype != DType::F16, "f32 or bf16")?;
            model = model.with_type(dtype);
        }
        let wanted = format!("below {}", layout.world_size());
        self.ranks
            .iter()
            .try_for_each(|&rank| require("ranks", rank, rank < layout.world_size(), &wanted))?;
        let options = &[options];
        let forecast = |offload| {
            let settings = &Settings { offload, ..settings.clone() };
            Setup { model: &model, layout, options, settings }
                .totals_on_hopper(self.multiprocessors.into())
        };
        let state = forecast(Offload::State)?;
        // Master weights are all that these two modes differ in.
        let all = if options[0].master_weights { forecast(Offload::All)? } else { state.clone() };
        let modes = [forecast(Offload::None)?, state, all];
        let totals = &modes[settings.offload as usize];

        let sizes = [
            count(model.tensors.len(), "tensor"),
            count(model.parameters(), "parameter"),
            count(layout.world_size(), "rank"),
        ];
        output.text(format!("{} under {layout}: {}\n", self.model, sizes.join(", ")));
        self.print_tensors(&model, output)?;
        print_totals(&modes, settings.offload, output);
        print_modes(&modes, output);
        if let Some(most) = totals
            .iter()
            .map(|rank| rank.ledger.workspace_bytes())
            .max()
            .filter(|&most| most > settings.workspace_bytes)
        {
            let cause =
                "a single matrix needs it, or the chunk size and warm-up that were given do";
            note(format!(
                "the workspace reaches {} MiB, which is over its budget: {cause}",
                mib(most)
            ));
        }
        Ok(SUCCESS)
    }

    /// In text, tensors that differ only in their numbers share a line.
    fn print_tensors(&self, model: &Model, output: Output) -> Result<()> {
        let placed = model.place(&self.layout)?;
        let (mut lines, mut alike) = (Vec::new(), HashMap::new());
        for (entry, placed) in model.tensors.iter().zip(&placed) {
            if output.json {
                let blocks = self.blocks(entry, placed.stage, &placed.sharding)?;
                output.record(&json!({
                    "tensor": entry.name,
                    "shape": entry.shape,
                    "route": entry.route.to_string(),
                    "reason": entry.reason,
                    "stage": placed.stage,
                    "sharding": placed.sharding.to_string(),
                    "blocks": blocks.iter().map(block_record).collect::<Vec<_>>(),
                }));
            }
            let key = (entry.pattern(), &entry.shape, &entry.route, placed.stage, &placed.sharding);
            let line = *alike.entry(key).or_insert(lines.len());
            lines.extend((line == lines.len()).then_some((entry, placed, 0)));
            lines[line].2 += 1;
        }

        let (mut routes, mut blocks) = (Vec::new(), Vec::new());
        for (entry, placed, copies) in lines {
            let name = if copies > 1 { entry.pattern() } else { entry.name.clone() };
            let route = if entry.route == crate::Route::AdamW {
                "AdamW".into()
            } else {
                format!("Muon {}", entry.route)
            };
            routes.push([
                name.clone(),
                copies.to_string(),
                format!("{:?}", entry.shape),
                route,
                entry.reason.into(),
            ]);
            let own = self.blocks(entry, placed.stage, &placed.sharding)?;
            let own: Vec<String> =
                own.iter().map(|(rank, block)| format!("{rank}: {block}")).collect();
            blocks.push(format!(
                "{name} (stage {}; {})\n  {}",
                placed.stage,
                placed.sharding,
                own.join("  ")
            ));
        }
        output.table(["tensor", ">count", "shape", "goes to", "because"], &routes);
        if self.layout.world_size() > 1 {
            output
                .text(format!("\nBlocks, by rank (--ranks shows others):\n{}", blocks.join("\n")));
        }
        Ok(())
    }

    fn blocks(
        &self,
        entry: &Entry,
        stage: usize,
        sharding: &Sharding,
    ) -> Result<Vec<(usize, Block)>> {
        let size = self.layout.stage_size();
        let shown = |rank: &usize| {
            if self.ranks.is_empty() {
                rank % size < RANKS_SHOWN
            } else {
                self.ranks.contains(rank)
            }
        };
        (stage * size..(stage + 1) * size)
            .filter(shown)
            .map(|rank| Ok((rank, sharding.block(&entry.shape, rank % size)?)))
            .collect()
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
fn print_totals(modes: &[Vec<Totals>], offload: Offload, output: Output) {
    let totals = &modes[offload as usize];
    let row = |rank: &Totals| {
        let mut record = json!(rank);
        record["offload"] = json!(offload);
        for (mode, ranks) in Offload::ALL.iter().zip(modes) {
            let ledger = ranks[rank.rank].ledger;
            record["modes"][mode.name()] = json!({"device_bytes": ledger.device_bytes(), "driver_bytes": ledger.driver_bytes(), "pinned_bytes": ledger.pinned_bytes});
        }
        output.record(&record);
        let [a, b, c, d] =
            [rank.rank, rank.stage, rank.matrices, rank.exchanges].map(|number| number.to_string());
        let [e, f, g, h, i, j, k] = [
            rank.sent_bytes,
            rank.received_bytes,
            rank.weight_bytes,
            rank.ledger.state_bytes,
            rank.ledger.workspace_bytes(),
            rank.ledger.staging_bytes,
            rank.ledger.pinned_bytes,
        ]
        .map(mib);
        [a, b, c, format!("{:.3}", rank.flops / 1e9), d, e, f, g, h, i, j, k]
    };
    output.text(format!("\nForecast for one step with offload {offload}, in MiB where not said:"));
    let headings = [
        ">rank",
        ">stage",
        ">matrices",
        ">GFLOP",
        ">exchanges",
        ">sent",
        ">received",
        ">weights",
        ">state",
        ">workspace",
        ">staging",
        ">pinned",
    ];
    output.table(headings, &totals.iter().map(row).collect::<Vec<_>>());

    let flops = totals.iter().map(|rank| rank.flops);
    let (busiest, mean) =
        (flops.clone().fold(0.0, f64::max), flops.sum::<f64>() / totals.len() as f64);
    if totals.len() > 1 && mean > 0.0 {
        output.text(format!("The busiest rank has {:.3} times the mean cost.", busiest / mean));
    }
}

fn print_modes(modes: &[Vec<Totals>], output: Output) {
    let row = |(mode, ranks): (&Offload, &Vec<Totals>)| {
        let ledgers = || ranks.iter().map(|rank| rank.ledger);
        let (device, pinned) = (
            ledgers().map(|ledger| ledger.driver_bytes()),
            ledgers().map(|ledger| ledger.pinned_bytes),
        );
        let [device, most, all] =
            [device.max().unwrap_or(0), pinned.clone().max().unwrap_or(0), pinned.sum()].map(mib);
        [mode.to_string(), device, most, all]
    };
    output.text("\nForecast of the optimizer's own memory in each mode, with the driver's page tables, in MiB:");
    let headings =
        ["offload", ">device, fullest rank", ">pinned, fullest rank", ">pinned, all ranks"];
    output.table(headings, &Offload::ALL.iter().zip(modes).map(row).collect::<Vec<_>>());
}
