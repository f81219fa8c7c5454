//! Made-up records. Their numbers are plausible, but none was measured.

use serde_json::{Value, json};

use super::support::{committed, with};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

fn record(job: &str, fields: Value) -> Value {
    let environment = json!({"version": "0.1.0", "device": "Made-up card 80GB", "driver": "580.82",
        "driver_cuda": "13.0", "nvrtc": "13.0", "kernels": "0123abcd4567", "run": "made-up"});
    with(fields, &[("/format", json!(1)), ("/job", json!(job)), ("/environment", environment)])
}

pub fn timing(job: &str, workload: &str, peer: &str, ms: f64) -> Value {
    let mut record = record(job, json!({"workload": workload, "peer": peer, "ms": ms}));
    if peer == "orthostep" {
        record["spread_ms"] = json!([ms * 0.98, ms * 1.04]);
        record["floor_ms"] = json!(ms * 0.6);
        record["cublas_ms"] = json!(ms * 1.6);
        record["shape"] = json!([8, 768, 3072]);
        record["workspace_mib"] = json!(120.5 + ms * 9.0);
    } else {
        record["environment"] = json!({"device": "Made-up card 80GB", "run": "made-up"});
    }
    record
}

/// A model of 30 billion parameters, in `shards` parts.
pub fn memory(layout: &str, offload: &str, ranks: u64, shards: u64) -> Value {
    let share = 30_500_000_000 / shards;
    let pinned =
        share * [("state", 4), ("all", 8)].iter().find(|it| it.0 == offload).map_or(0, |it| it.1);
    let rank = |rank: u64| {
        let ledger = json!({"state_bytes": 8 * share - pinned, "pinned_bytes": pinned,
            "staging_bytes": (pinned / 16).min(256 * MIB), "table_bytes": MIB, "spare_bytes": 0,
            "scratch_bytes": if rank % 400 < 250 { 850 * MIB } else { 300 * MIB },
            "exchange_bytes": if shards > 1 { 192 * MIB } else { 0 }, "gathered_bytes": 0});
        let measured = (ranks == 8 && shards == 8).then_some(&ledger);
        let driver = measured.map(|_| 8 * share - pinned + 1310 * MIB);
        json!({"rank": rank, "weight_bytes": 2 * share, "gradient_bytes": 2 * share,
            "forecast": ledger, "measured": measured, "driver_bytes": driver})
    };
    let fields = json!({"workload": "moe-30b", "layout": layout, "offload": offload,
        "weights": "bf16+masters", "momentum": "f32", "ranks_a_host": 8, "simulated": true,
        "device_capacity_bytes": 80 * GIB, "host_capacity_bytes": 1024 * GIB,
        "other_device_bytes": 12 * GIB, "other_host_bytes": 64 * GIB,
        "ranks": Vec::from_iter((0..ranks).map(rank))});
    record("memory", fields)
}

pub fn host(workload: &str, ratio: f64) -> Value {
    let names = ["start", "weights", "optimizer", "gradients", "step 1", "step 2", "step 3"];
    let phase = |(phase, place): (&str, u64)| {
        let resident = (900 + 60 * place.min(4)) * MIB;
        let added = if place < 2 { 0 } else { (ratio * 256.0) as u64 * MIB };
        json!({"phase": phase, "resident_bytes": resident, "offloaded_bytes": resident + added})
    };
    let phases = Vec::from_iter(names.into_iter().zip(0..).map(phase));
    let fields = json!({"workload": workload, "ranks": 8, "pinned_bytes": 256 * MIB,
        "ratio": ratio, "phases": phases, "simulated": true});
    record("host", fields)
}

fn pinning(mib: u64) -> Value {
    let fields = json!({"bytes": mib * MIB, "pinned_resident_bytes": (mib + 1) * MIB,
        "ordinary_resident_bytes": mib * MIB, "pinned_ms": mib as f64 * 0.9 + 1.0,
        "ordinary_ms": mib as f64 * 0.4});
    record("pinning", fields)
}

pub fn offload(workload: &str, ms: f64) -> Value {
    let fields = json!({"workload": workload, "weights": "f32", "offload": "state", "ms": ms,
        "moved_bytes": 3_892_000_000_u64, "spread_ms": [ms - 1.0, ms + 2.0], "link_ms": 80.0,
        "resident_ms": 47.0, "in_turn_ms": 188.0, "staging_bytes": 232 * MIB});
    record("offload", fields)
}

fn segments(count: u64) -> Value {
    let fields = json!({"segments": count, "segment_bytes": MIB, "iterations": 1000,
        "cursor_ns": 18.5, "snapshot_ns": 40 + 11 * count, "registration": "window"});
    record("segments", fields)
}

pub fn span(stream: &str, name: &str, start_ms: f64, end_ms: f64) -> Value {
    json!({"stream": stream, "name": name, "start_ms": start_ms, "end_ms": end_ms})
}

pub fn timeline(rank: u32, ranks: u32, chunks: u32) -> Value {
    let mut spans = Vec::new();
    for chunk in 0..chunks {
        let start = f64::from(chunk) * (4.0 + f64::from(rank % 7) * 0.05);
        spans.push(span("fetch", "fetch", start, start + 3.6));
        let mut now = start + 3.6;
        let work = [("guard", 0.1), ("momentum", 0.4), ("norms", 0.02), ("normalise", 0.15)];
        for (name, ms) in work.into_iter().chain([("product", 0.13); 15]).chain([("update", 0.3)]) {
            spans.push(span("compute", name, now, now + ms));
            now += ms + 0.004;
        }
        spans.push(span("exchange", "exchange", start + 4.1, start + 4.9));
        spans.push(span("write-back", "write_back", now, now + 3.5));
    }
    let fields = json!({"workload": "dense-1b", "layout": format!("fsdp{ranks}"), "rank": rank,
        "offload": "state", "ranks": ranks, "simulated": ranks > 1, "spans": spans});
    record("timeline", fields)
}

pub fn layout(ranks: u64, mode: &str) -> Value {
    let sharing = if mode == "pipeline" { ranks } else { 1 };
    let (compute, traffic) = (47.0 / sharing as f64, (ranks - 1) * 2 * GIB / ranks / sharing);
    let traffic_ms = traffic as f64 / 200e6;
    let fields = json!({"workload": "dense-1b", "layout": format!("fsdp{ranks}"), "mode": mode,
        "ranks": ranks, "rank": 0, "compute_ms": compute, "traffic_bytes": traffic,
        "spread_ms": [compute * 0.98, compute * 1.03], "link_gb_s": 200, "traffic_ms": traffic_ms,
        "ms": compute + traffic_ms, "forecast": ranks > 1,
        "peak_bytes": 4 * GIB / ranks + 800 * MIB / sharing});
    record("layout", fields)
}

pub fn parity(layout: &str, backend: &str, transport: &str, equal: bool) -> Value {
    let fields = json!({"case": format!("experts/{layout}"), "model": "tiny", "layout": layout,
        "ranks": 8, "backend": backend, "transport": transport, "simulated": backend == "cuda",
        "against": "oracle", "steps": 2, "equal": equal, "digest": "00c0ffee00c0ffee"});
    record("parity", fields)
}

pub fn failed_parity(layout: &str, tensor: &str) -> Value {
    let mismatch = json!({"rank": 3, "tensor": tensor, "part": "momentum", "coordinate": [5, 17],
        "detail": "expected 0.25, found 0.5"});
    let changes = [("/mismatch", mismatch), ("/kernels", json!(["wgmma 128x256"]))];
    with(parity(layout, "cuda", "local", false), &changes)
}

/// A sweep of a user's own layouts.
pub fn own_layouts(count: usize) -> Vec<Value> {
    let case = |place: usize| {
        let layout = format!("fsdp{}_ep4", 4 + place / 2 * 4);
        let case = format!("{}{layout}", ["", "offload-all/"][place % 2]);
        with(parity(&layout, "cuda", "local", true), &[("/case", json!(case))])
    };
    (0..count).map(case).collect()
}

/// A user's function beside ours.
pub fn own_function(workloads: u32) -> Vec<Value> {
    let pair = |place: u32| {
        let own =
            ("my_newton_schulz", 0.8 + f64::from(place), (place != 1).then_some(0.021), false);
        [("orthostep", 1.0, Some(0.0027), true), own].map(|(peer, ms, error, same)| {
            let fields = json!({"workload": format!("layer {place}"), "peer": peer, "ms": ms,
                "shape": [4, 768, 768 + 256 * place], "error": error, "same_in_batches": same});
            record("orthogonalize", fields)
        })
    };
    (0..workloads).flat_map(pair).collect()
}

pub fn ranking(coefficients: &str, steps: u32, gflop: f64, distance: Option<f64>) -> Value {
    let fields = json!({"input": "gradients", "coefficients": coefficients, "steps": steps,
        "method": "gram", "operand": "f16", "restarts": [], "matrices": 48, "gflop": gflop,
        "distance": distance, "diverged": if distance.is_some() { 0 } else { 3 }, "default": false,
        "worst": "layers.3.mlp.down_proj.weight", "worst_distance": distance.map(|it| 1.7 * it)});
    record("ranking", fields)
}

/// Four tables, at six lengths and in three ways.
pub fn candidates() -> Vec<Value> {
    let own = "3.4445,-4.775,2.0315;3.1,-4.2,1.9;2.9,-3.7,1.6;2.1,-1.9,0.7;1.875,-1.25,0.375";
    let tables = [
        ("classic", 0.5, 0.17),
        ("quintic", 0.42, 0.03),
        ("polar-express", 0.36, 0.05),
        (own, 0.6, 0.01),
    ];
    let mut all = Vec::new();
    for ((table, rate, floor), steps) in tables.iter().flat_map(|&it| (3..9).map(move |n| (it, n)))
    {
        let ways = [("standard", &[][..], 130.0), ("gram", &[2], 70.0), ("gram", &[], 60.0)];
        for (method, restarts, cost) in ways {
            let distance = floor + 9.0 * f64::powi(rate, steps + 1) * (1.0 + 1.0 / cost);
            let distance = (cost > 60.0 || steps < 7).then_some(distance.min(0.9));
            let changes = [
                ("/method", json!(method)),
                ("/restarts", json!(restarts)),
                ("/default", json!((table, steps, cost) == ("classic", 5, 70.0))),
            ];
            let gflop = 100.0 + cost * f64::from(steps);
            all.push(with(ranking(table, steps as u32, gflop, distance), &changes));
        }
    }
    all
}

pub fn quality(coefficients: &str, method: &str, operand: &str) -> Value {
    let mut spectra = vec![Vec::from_iter((0..48).map(|place| 0.5 * 0.87_f64.powi(place)))];
    for iteration in 0..5 {
        let next =
            spectra[iteration].iter().map(|x| 3.4445 * x - 4.775 * x.powi(3) + 2.0315 * x.powi(5));
        let mut next = Vec::from_iter(next);
        next.sort_by(|a, b| b.total_cmp(a));
        spectra.push(next);
    }
    let scale = 2e-4 * (operand.len() as f64 - 2.0).powi(3) * (coefficients.len() as f64 / 6.0);
    let error = [1, 2, 3, 4, 5].map(|it| scale * (9.0 / method.len() as f64 + 0.5).powi(it));
    let fields = json!({"input": "decaying", "shape": [768, 3072], "coefficients": coefficients,
        "method": method, "operand": operand, "singular_values": spectra, "error": error});
    record("quality", fields)
}

pub fn kernel(kernel: &str, build: &str, ms: f64) -> Value {
    let fields = json!({"workload": "attention", "kernel": kernel, "build": build, "ms": ms,
        "floor_ms": 0.4, "registers": 168, "spill_bytes": 0, "shared_bytes": 200_704,
        "verdict": "same bits"});
    record("kernel", fields)
}

/// What `kernels check` writes for one workload after an edit that saves a tenth of each time.
pub fn check_of_an_edit() -> Vec<Value> {
    let builds = |shipped: Value| {
        let scaled = |ms: &Value| json!(0.9 * ms.as_f64().unwrap());
        let changes = [
            ("/build", json!("edited")),
            ("/ms", scaled(&shipped["ms"])),
            ("/spread_ms", json!([0, 1].map(|end| scaled(&shipped["spread_ms"][end])))),
        ];
        [shipped.clone(), with(shipped, &changes)]
    };
    committed("kernels")
        .into_iter()
        .filter(|it| it["workload"] == "gpt2-mlp")
        .flat_map(builds)
        .collect()
}

pub fn training(model: &str, optimizer: &str, seed: u32, steps: u32) -> Value {
    let (drift, ms, mib) =
        if optimizer == "orthostep" { (0.0, 2.8, 900) } else { (0.02, 9.1, 1200) };
    let loss = |step: u32| {
        let noise = 0.08 * f64::from(step * step + 977 * seed).sin();
        let rate = (20.0 + f64::from(seed)) / f64::from(steps);
        2.4 + 7.0 / (1.0 + rate * f64::from(step)) + noise + drift
    };
    let fields = json!({"model": model, "optimizer": optimizer, "seed": seed, "steps": steps,
        "loss": Vec::from_iter((0..steps).map(loss)), "optimizer_ms": ms, "peak_bytes": mib * MIB});
    record("training", fields)
}

pub fn doctor(ranks: u32, gpus: u32, equal: bool) -> Value {
    let exchange = json!({"ms": 1.6, "spread_ms": [1.5, 1.7], "sent_bytes": 448 * MIB, "gb_s": 293.6,
        "compute": {"ms": 6.0, "spread_ms": [5.9, 6.2]}, "hidden": 0.75});
    let layout = format!("fsdp{ranks}");
    let fields = json!({"ranks": ranks, "gpus": gpus, "backend": "cuda", "transport": "nccl",
        "against": "oracle", "parity": [{"layout": layout, "equal": equal}], "layout": layout,
        "matrices": 8 * ranks, "shape": [8192, 2048], "kernels": ["hopper 128x256"], "ms": 6.4,
        "spread_ms": [6.3, 6.6], "exchange": (ranks > 1).then_some(exchange)});
    record("doctor", fields)
}

pub fn training_step(setting: &str, ms: f64, gib: u64) -> Value {
    let span = |stream, name, [from, to]: [f64; 2]| json!({"stream": stream, "name": name, "start_ms": from * ms, "end_ms": to * ms});
    let spans = [span("compute", "forward", [0.0, 0.3]), span("fetch", "fetch", [0.4, 0.9])];
    let peak = gib << 30;
    let fields = json!({"workload": "dense-1b", "setting": setting, "ms": ms, "spread_ms": [ms - 1.0, ms + 1.0],
        "peak_bytes": peak, "reserved_bytes": peak + MIB, "spans": spans,
        "memory": [[0.0, peak / 4], [0.3 * ms, peak], [ms, peak / 2]]});
    record("training-step", fields)
}

/// One small record of each job.
pub fn one_of_each() -> Vec<Value> {
    vec![
        timing("orthogonalize", "attention", "orthostep", 1.0),
        timing("step", "dense-1b", "orthostep", 40.0),
        record("oracle", json!({"rate": 7.2})),
        offload("dense-1b", 90.0),
        segments(10),
        memory("single", "state", 1, 1),
        host("matrices", 1.01),
        pinning(8),
        timeline(0, 1, 1),
        layout(1, "pipeline"),
        parity("dp8", "cpu", "local", true),
        quality("classic", "gram", "f16"),
        with(ranking("classic", 5, 400.0, Some(0.2)), &[("/default", json!(true))]),
        kernel("product", "shipped", 0.5),
        training("dense", "orthostep", 0, 1),
        doctor(8, 8, true),
        training_step("resident", 330.0, 44),
    ]
}

/// What a full run might leave, with some bad news in it.
pub fn full_run() -> Vec<Value> {
    let mut all = vec![host("matrices", 1.01), host("matrices+vectors", 1.04)];
    let layouts = [("single", 1, 1), ("dp8", 8, 1), ("fsdp8", 8, 8), ("hsdp4x16", 64, 16)];
    let large = [("fsdp256_ep8", 256, 256), ("fsdp1024_ep64", 1024, 1024)];
    for (name, ranks, shards) in layouts.into_iter().chain(large) {
        all.extend(["none", "state", "all"].map(|mode| memory(name, mode, ranks, shards)));
        all.extend(["pipeline", "all-gather"].map(|mode| layout(ranks, mode)));
        all.extend(["cpu", "cuda"].map(|backend| parity(name, backend, "local", true)));
        all.extend((ranks > 1).then(|| parity(name, "cuda", "nccl", ranks != 64)));
    }
    for (workload, ours, peer) in [("small", 1.1, 1.4), ("large", 18.6, 18.2), ("ragged", 0.9, 2.8)]
    {
        let entrants = [("orthostep", ours), ("cublas", peer * 1.5), ("gns-gram", peer)];
        all.extend(entrants.map(|(name, ms)| timing("orthogonalize", workload, name, ms)));
        all.extend([0, 2].map(|it| timing("step", workload, entrants[it].0, entrants[it].1 * 4.0)));
        all.push(offload(workload, 85.0 + ours));
        all.push(kernel(workload, "shipped", ours));
    }
    all.extend([8, 16, 32, 64, 128].map(pinning));
    all.extend([10, 50, 100, 200, 500, 1000].map(segments));
    all.extend((0..8).map(|rank| timeline(rank, 8, 16)));
    all.extend((0..1024).step_by(93).map(|rank| timeline(rank, 1024, 2)));
    for table in ["classic", "polar-express"] {
        let ways = [("standard", "bf16"), ("standard", "f16"), ("gram", "f16")];
        all.extend(ways.map(|(method, operand)| quality(table, method, operand)));
    }
    for (optimizer, seed) in
        ["torch.optim.Muon", "orthostep"].map(|it| [0, 1, 2].map(|seed| (it, seed))).concat()
    {
        all.extend(
            [("dense", 150), ("experts", 2000)].map(|it| training(it.0, optimizer, seed, it.1)),
        );
    }
    all.extend(candidates());
    let settings = [("resident", 330.0, 44), ("state", 390.0, 39), ("overlapped", 340.0, 39)];
    all.extend(settings.map(|(setting, ms, gib)| training_step(setting, ms, gib)));
    all.push(failed_parity("fsdp8", "layers.0.mlp.experts.gate_up_proj"));
    all.extend([doctor(8, 8, true), doctor(4, 1, false), doctor(1, 1, true)]);
    let blown = [("/loss/38", json!(1e9)), ("/loss/39", Value::Null)];
    all.push(with(training("unstable", "torch.optim.Muon", 0, 60), &blown));
    all.push(training("unstable", "orthostep", 0, 60));
    let lost = [("/error/4", Value::Null), ("/singular_values/5", Value::Null)];
    all.push(with(quality("classic", "gram", "bf16"), &lost));
    all
}
