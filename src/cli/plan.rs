//! `orthostep plan`

use std::collections::HashMap;

use clap::Args;
use serde_json::{Value, json};

use super::SUCCESS;
use super::flags::{OptionFlags, PipelineFlags, parse};
use super::output::{Output, count, mib, note};
use crate::lab::forecast::{Setup, Totals};
use crate::lab::{Entry, Model};
use crate::options::require;
use crate::{Block, DType, Layout, Result, Sharding};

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
            model.tensors.iter_mut().for_each(|entry| entry.dtype = dtype);
        }
        let wanted = format!("below {}", layout.world_size());
        self.ranks
            .iter()
            .try_for_each(|&rank| require("ranks", rank, rank < layout.world_size(), &wanted))?;
        let totals =
            Setup { model: &model, layout, options: &[options], settings: &settings }.totals()?;

        let sizes = [
            count(model.tensors.len(), "tensor"),
            count(model.parameters(), "parameter"),
            count(layout.world_size(), "rank"),
        ];
        output.text(format!("{} under {layout}: {}\n", self.model, sizes.join(", ")));
        self.print_tensors(&model, output)?;
        print_totals(&totals, output);
        if let Some(most) = totals
            .iter()
            .map(|rank| rank.workspace_bytes)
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

fn print_totals(totals: &[Totals], output: Output) {
    let row = |rank: &Totals| {
        output.record(rank);
        let [a, b, c, d] =
            [rank.rank, rank.stage, rank.matrices, rank.exchanges].map(|number| number.to_string());
        let [e, f, g, h, i] = [
            rank.sent_bytes,
            rank.received_bytes,
            rank.weight_bytes,
            rank.state_bytes,
            rank.workspace_bytes,
        ]
        .map(mib);
        [a, b, c, format!("{:.3}", rank.flops / 1e9), d, e, f, g, h, i]
    };
    output.text("\nForecast for one step, in MiB where not said:");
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
    ];
    output.table(headings, &totals.iter().map(row).collect::<Vec<_>>());

    let flops = totals.iter().map(|rank| rank.flops);
    let (busiest, mean) =
        (flops.clone().fold(0.0, f64::max), flops.sum::<f64>() / totals.len() as f64);
    if totals.len() > 1 && mean > 0.0 {
        output.text(format!("The busiest rank has {:.3} times the mean cost.", busiest / mean));
    }
}
