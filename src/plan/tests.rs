use std::ops::Range;

use rstest::rstest;

use super::*;
use crate::op::{Arena, Evict, Move, Place, Prefetch, Role, Slot, Work};
use crate::{
    DType, Iteration, Method, Offload, Options, Placement, ProductKernel, Route, Settings, Sharding,
};

fn plans(shape: &[usize], iteration: Iteration, world_size: usize) -> Vec<Plan> {
    plans_with(shape, &Options { iteration, ..Options::default() }, Offload::None, world_size)
}

fn plans_with(shape: &[usize], options: &Options, offload: Offload, ranks: usize) -> Vec<Plan> {
    let sharding = Sharding::new(&[ranks], &[Placement::Shard(1)]).unwrap();
    let tensors = &[TensorSpec::new("w", shape, DType::Bf16, Route::Stack, sharding, options)];
    let settings = &Settings { chunk_size: Some(2), offload, ..Settings::default() };
    let request = Request {
        tensors,
        present: &[true],
        irregular: &[],
        clip: &[],
        settings,
        world_size: ranks,
    };
    let schedule = Schedule::new(request).unwrap();
    (0..ranks).map(|rank| schedule.plan(rank)).collect()
}

fn two_ranks() -> Vec<Plan> {
    plans(&[12, 16, 24], Iteration::default(), 2)
}

#[track_caller]
fn assert_caught(plans: &[Plan], words: &str) {
    let fault = check(plans).unwrap_err().to_string();
    assert!(fault.contains(words), "{fault}");
}

#[test]
fn offsets_reach_past_two_to_the_31() {
    let plans = plans(&[32_769, 256, 256], Iteration::default(), 1);
    check(&plans).unwrap();
    assert!(plans[0].bytes(Arena::Scratch) <= 1 << 30);
    let works = plans[0].ops.iter().map(|op| &op.work);
    let updates = works.flat_map(|it| if let Work::Update(items) = it { &items[..] } else { &[] });
    let guarded = Vec::from_iter(plans[0].guard.iter().map(|item| &item.0.elements));
    for runs in [updates.map(|item| &item.span.elements).collect(), guarded] {
        let next =
            |end, run: &&Range<_>| (run.start == end && run.len() < 1 << 31).then_some(run.end);
        let end = runs.iter().try_fold(0, next);
        assert_eq!(end, Some(32_769 << 16));
    }
}

#[rstest]
#[case(Method::Standard, 15 * 3 + 5)]
#[case(Method::Gram, 6 * 3 + 14)]
fn five_steps_cost_what_the_formula_says(#[case] method: Method, #[case] cubes: usize) {
    let iteration = Iteration { method, ..Iteration::default() };
    let class = matrix::MatrixClass { rows: 30, columns: 10, iteration: &iteration };
    assert_eq!(class.cost(), cubes as u128 * 1000);
    let plan = plans(&[1, 30, 10], iteration, 1).remove(0);
    let products = plan.ops.iter().filter_map(|op| op.product().map(|product| product.shape()));
    let costs = products.map(|p| p.rows * p.columns * p.depth * if p.symmetric { 1 } else { 2 });
    assert_eq!(costs.sum::<usize>(), cubes * 1000);
}

#[test]
fn exchanges_overlap_the_iteration() {
    let plan = two_ranks().remove(0);
    let awaited_at = |exchange| {
        plan.ops.iter().position(|op| {
            op.queue() == Queue::Compute && op.waits.iter().any(|&wait| wait >= exchange)
        })
    };
    let exchanges: Vec<usize> =
        (0..plan.ops.len()).filter(|&op| plan.ops[op].queue() == Queue::Exchange).collect();
    let hidden = |&&exchange: &&usize| {
        let meanwhile = &plan.ops[exchange..awaited_at(exchange).unwrap()];
        meanwhile.iter().any(|op| op.work.name() == "product")
    };
    // All but the first gather and the last scatter.
    assert_eq!((exchanges.len(), exchanges.iter().filter(hidden).count()), (12, 10));
}

#[test]
fn the_checker_misses_no_dropped_wait() {
    let good = two_ranks();
    check(&good).unwrap();
    let waiting: Vec<usize> =
        (0..good[1].ops.len()).filter(|&op| !good[1].ops[op].waits.is_empty()).collect();
    assert!(waiting.len() >= 20);
    for op in waiting {
        let mut plans = good.clone();
        plans[1].ops[op].waits.clear();
        assert_caught(&plans, "without waiting for");
    }
}

#[test]
fn the_checker_misses_no_dropped_wait_for_the_staging_ring() {
    let options = Options { master_weights: true, ..Options::default() };
    let good = plans_with(&[6, 96, 256], &options, Offload::All, 1);
    check(&good).unwrap();
    let waiting: Vec<usize> =
        (0..good[0].ops.len()).filter(|&op| !good[0].ops[op].waits.is_empty()).collect();
    for queue in [Queue::Compute, Queue::Fetch, Queue::WriteBack] {
        assert!(waiting.iter().filter(|&&op| good[0].ops[op].queue() == queue).count() >= 20);
    }
    for op in waiting {
        let mut plans = good.clone();
        plans[0].ops[op].waits.clear();
        assert_caught(&plans, "without waiting for");
    }
}

/// Two steps, each between a prefetch of the first tensors and their eviction, with the waits that
/// `backend::CopyStreams` makes.
fn two_fetched_steps(fetched: usize) -> Plan {
    let options = Options { master_weights: true, ..Options::default() };
    let whole = Sharding::replicated(1).unwrap();
    let spec =
        |route| TensorSpec::new("w", &[6, 96, 256], DType::Bf16, route, whole.clone(), &options);
    let tensors = &[Route::Stack, Route::AdamW, Route::Stack].map(spec);
    let settings = &Settings { offload: Offload::All, ..Settings::default() };
    let request = Request {
        tensors,
        present: &[true; 3],
        irregular: &[],
        clip: &[],
        settings,
        world_size: 1,
    };
    let schedule = Schedule::new(request).unwrap();
    let (step, map) =
        (schedule.plan_with_fetched(0, &Vec::from_iter(0..fetched), &[]), schedule.state_map(0));
    let copies = Vec::from_iter((0..fetched).flat_map(|tensor| map.copies(tensor)));

    let mut ops: Vec<Op> = Vec::new();
    let last_of = |ops: &[Op], queue| ops.iter().rposition(|op| op.queue() == queue);
    for _ in 0..2 {
        let waits = Vec::from_iter(last_of(&ops, Queue::WriteBack));
        ops.push(Op { waits, ..Op::new(Work::Prefetch(Prefetch(copies.clone()))) });
        let first = ops.len();
        for (index, op) in step.ops.iter().enumerate() {
            let mut waits = Vec::from_iter(op.waits.iter().map(|wait| wait + first));
            waits.extend(last_of(&step.ops[..index], op.queue()).is_none().then_some(first - 1));
            ops.push(Op { waits, ..op.clone() });
        }
        let waits = Vec::from_iter(last_of(&ops, Queue::Compute));
        ops.push(Op { waits, ..Op::new(Work::Evict(Evict(copies.clone()))) });
    }
    Plan { ops, ..step }
}

#[rstest]
fn copies_between_steps_are_sound_and_need_each_wait(#[values(1, 2, 3)] fetched: usize) {
    let good = two_fetched_steps(fetched);
    check(std::slice::from_ref(&good)).unwrap();
    assert_eq!(good.ops.iter().any(|op| op.work.name() == "fetch"), fetched < 3);
    let is_copy = |op: usize| matches!(good.ops[op].work, Work::Prefetch(_) | Work::Evict(_));
    let joins =
        |op: usize| good.ops[op].is_kernel() && good.ops[op].waits.iter().any(|&it| is_copy(it));
    let waiting = (1..good.ops.len()).filter(|&op| is_copy(op) || joins(op));
    // With the ring in use, its own waits make some of these needless.
    for op in waiting.filter(|_| fetched == 3) {
        let mut plan = good.clone();
        plan.ops[op].waits.clear();
        assert_caught(&[plan], "without waiting for");
    }
}

#[test]
fn the_checker_finds_other_faults() {
    let planted = |plant: fn(&mut Plan)| {
        let mut plans = two_ranks();
        plant(&mut plans[1]);
        plans
    };
    fn last_exchange(plan: &mut Plan) -> &mut Work {
        &mut plan.ops.iter_mut().rfind(|op| op.queue() == Queue::Exchange).unwrap().work
    }
    assert_caught(&planted(|plan| plan.workspace_bytes[0] -= 256), "past its end");
    let unwritten = planted(|plan| plan.ops[0].work = Work::Copy(Vec::new()));
    assert_caught(&unwritten, "before anything writes it");
    assert_caught(&planted(|plan| plan.ops[0].waits.push(5)), "waits for a later one");
    let unmatched = planted(|plan| *last_exchange(plan) = Work::Copy(Vec::new()));
    assert_caught(&unmatched, "rank 0 has 12 exchanges, but rank 1 has 11");
    assert_caught(
        &planted(|plan| {
            if let Work::Exchange(exchange) = last_exchange(plan) {
                exchange.sends[0].bytes.end -= 2
            }
        }),
        "in exchange 11, rank 1 sends 382 bytes to rank 0, which expects 384",
    );
    assert_caught(
        &planted(|plan| {
            plan.ops.iter_mut().for_each(|op| {
                if let Work::Product(product) = &mut op.work {
                    product.b = product.d
                }
            })
        }),
        "rank 1: operation",
    );
    assert_caught(
        &planted(|plan| {
            let source = Place::consecutive(Slot::Workspace(Arena::Scratch, DType::Bf16), 0);
            let target = Place::consecutive(Slot::Tensor(0, Role::Gradient), 0);
            plan.ops.extend(Plan::of(Work::Copy(vec![Move { source, target, count: 1 }])).ops);
        }),
        "which is the caller's",
    );
}

/// There is one chunk, and one copy always packs its U.
#[rstest]
#[case::halves([256, 192], 2, 1)]
#[case::a_short_last_shard([255, 192], 2, 1)]
#[case::a_shard_that_starts_inside_a_block([260, 192], 2, 2)]
#[case::resident([256, 128], 2, 2)]
#[case::too_many_shards([1024, 192], 16, 2)]
fn shards_of_whole_blocks_are_normalised_where_they_arrive(
    #[case] size: [usize; 2],
    #[case] ranks: usize,
    #[case] copies: usize,
) {
    let plans = plans(&[2, size[0], size[1]], Iteration::default(), ranks);
    check(&plans).unwrap();
    assert_eq!(count(&plans[0], "copy"), copies);
}

#[test]
fn replicas_all_iterate_at_once_and_receive_in_rounds() {
    let settings = &Settings::default();
    let (shape, sharding) = ([32, 14_336, 4096], Sharding::replicated(8).unwrap());
    let options = &Options::default();
    let tensors = &[TensorSpec::new("w", &shape, DType::F32, Route::Stack, sharding, options)];
    let request =
        Request { tensors, present: &[true], irregular: &[], clip: &[], settings, world_size: 8 };
    let schedule = Schedule::new(request).unwrap();
    let chunks = schedule.chunks.iter().map(|it| (it.jobs.len(), it.gathers, it.scatters));
    assert_eq!(chunks.collect::<Vec<_>>(), [(8, false, 7); 4]);
    let plans: Vec<Plan> = (0..8).map(|rank| schedule.plan(rank)).collect();
    check(&plans).unwrap();
    assert!(plans.iter().all(|plan| plan.workspace_bytes.iter().sum::<usize>() <= 1 << 30));
}

fn plan_of_stacks(shapes: &[[usize; 3]], settings: &Settings, irregular: &[usize]) -> Plan {
    let whole = Sharding::replicated(1).unwrap();
    let spec = |shape: &[usize; 3]| {
        TensorSpec::new("w", shape, DType::F32, Route::Stack, whole.clone(), &Options::default())
    };
    let (tensors, present) = (&Vec::from_iter(shapes.iter().map(spec)), &vec![true; shapes.len()]);
    let request = Request { tensors, present, irregular, clip: &[], settings, world_size: 1 };
    Schedule::new(request).unwrap().plan(0)
}

/// Three stacks that can overlap.
fn overlapped(settings: &Settings, irregular: &[usize]) -> Plan {
    plan_of_stacks(&[[41, 256, 256], [41, 256, 1024], [2, 512, 256]], settings, irregular)
}

/// Twenty small stacks of different shapes.
fn mixed(settings: &Settings) -> Plan {
    plan_of_stacks(&Vec::from_iter((0..20).map(|i| [1 + i % 3, 60 + 10 * i, 200])), settings, &[])
}

fn count(plan: &Plan, name: &str) -> usize {
    plan.ops.iter().filter(|op| op.work.name() == name).count()
}

#[rstest]
fn mixes_are_sound_and_keep_to_their_workspace(#[values(3, 6, 1024)] mib: usize) {
    let plan = mixed(&Settings { workspace_bytes: mib << 20, ..Settings::default() });
    assert!(plan.bytes(Arena::Scratch) <= mib << 20 && plan.ops.iter().any(|op| op.is_mixed));
    assert_eq!(plan.batches().len(), 20);
    check(&[plan]).unwrap();
}

#[test]
fn a_mix_shares_momentum_and_update_unless_it_is_unfused_or_its_kernel_is_the_users() {
    let launches = |settings| ["momentum", "update"].map(|name| count(&mixed(&settings), name));
    assert_eq!(launches(Settings::default()), [3, 3]);
    for settings in [
        Settings { fused: false, ..Settings::default() },
        Settings { product: ProductKernel::Mma, ..Settings::default() },
        Settings { kernel_dir: Some("mine".into()), ..Settings::default() },
    ] {
        assert_eq!(launches(settings), [20, 20]);
    }
}

#[test]
fn the_checker_catches_iterations_side_by_side_in_the_same_scratch() {
    let mut plan = mixed(&Settings::default());
    let first = plan.ops.iter().position(|op| op.is_mixed).unwrap();
    let again = plan.ops[first..first + plan.products_from(first).len()].to_vec();
    plan.ops.splice(first..first, again);
    assert_caught(&[plan], "cannot run beside its mix");
}

#[rstest]
fn overlapped_plans_are_sound_and_keep_to_their_workspace(#[values(4, 9, 20, 1024)] mib: usize) {
    let plan = overlapped(&Settings { workspace_bytes: mib << 20, ..Settings::default() }, &[]);
    assert!(plan.bytes(Arena::Scratch) <= mib << 20);
    assert!(plan.ops.iter().any(|op| op.overlaps));
    assert_eq!(plan.batches().iter().map(|shape| shape.batch).sum::<usize>(), 84);
    check(&[plan]).unwrap();
}

#[rstest]
fn a_step_evicts_each_tensor_once_it_is_done_with_it(#[values(1, 5, 64)] apart: usize) {
    let whole = Sharding::replicated(1).unwrap();
    let spec =
        TensorSpec::new("w", &[256, 256], DType::F32, Route::Matrix, whole, &Options::default());
    let (tensors, all) = (&vec![spec; 64], Vec::from_iter(0..64));
    let settings = &Settings { offload: Offload::State, ..Settings::default() };
    let request = Request {
        tensors,
        present: &[true; 64],
        irregular: &[],
        clip: &[],
        settings,
        world_size: 1,
    };
    let early = Vec::from_iter((0..64).step_by(apart));
    let plan = Schedule::new(request).unwrap().plan_with_fetched(0, &all, &early);
    check(std::slice::from_ref(&plan)).unwrap();
    assert!(plan.bytes(Arena::Scratch) <= 4 << 20 && plan.ops.iter().any(|op| op.overlaps));
    let mut evicted = Vec::from_iter(plan.evicted());
    evicted.sort();
    assert_eq!(evicted, early);
    // A fused launch has no event until its last product.
    for (index, op) in plan.ops.iter().enumerate().filter(|(_, op)| op.queue() == Queue::WriteBack)
    {
        let after = op.waits[0];
        assert!(!plan.ops[after].overlaps && plan.ops[after + 1].product().is_none());
        let mut unordered = plan.clone();
        unordered.ops[index].waits.clear();
        assert_caught(&[unordered], "without waiting for");
    }
}

#[test]
fn only_regular_tensors_overlap_and_only_when_fused() {
    let overlapping = |plan: Plan| plan.ops.iter().filter(|op| op.overlaps).count();
    // Each batch but the first has three passes before it hidden, and each but the last one after it.
    assert_eq!(overlapping(overlapped(&Settings::default(), &[])), 8);
    assert_eq!(overlapping(overlapped(&Settings::default(), &[1])), 4);
    assert_eq!(overlapping(overlapped(&Settings { fused: false, ..Settings::default() }, &[])), 0);
}

#[test]
fn the_checker_catches_a_pass_beside_products_that_need_it() {
    let mut plan = overlapped(&Settings::default(), &[]);
    let normalise = plan.ops.iter().position(|op| matches!(op.work, Work::Normalise(_))).unwrap();
    plan.ops[normalise].overlaps = true;
    assert_caught(&[plan], "with the products beside it");
}

/// Each size has room for one matrix's scratch, and for the buffers of one matrix in a chunk.
#[rstest]
fn two_ranks_keep_to_a_tight_workspace(#[values(15, 17, 19, 24, 40)] mib: usize) {
    let sharding = Sharding::new(&[2], &[Placement::Shard(1)]).unwrap();
    let tensors = &[TensorSpec::new(
        "w",
        &[12, 768, 3072],
        DType::F32,
        Route::Stack,
        sharding,
        &Options::default(),
    )];
    let settings = &Settings { workspace_bytes: (mib << 20) + (1 << 19), ..Settings::default() };
    let request =
        Request { tensors, present: &[true], irregular: &[], clip: &[], settings, world_size: 2 };
    let plan = Schedule::new(request).unwrap().plan(0);
    assert!(plan.workspace_bytes.iter().sum::<usize>() <= settings.workspace_bytes);
}

#[rstest]
fn a_function_takes_the_place_of_every_product(
    #[values("stack", "stack:transposed:interleaved=1,1")] route: &str,
    #[values(1, 3)] world_size: usize,
    #[values(Offload::None, Offload::State)] offload: Offload,
) {
    let sharding = Sharding::new(&[world_size], &[Placement::Shard(1)]).unwrap();
    let (route, options) =
        (route.parse().unwrap(), Options { normuon: true, ..Options::default() });
    let tensors = &[TensorSpec::new("w", &[6, 17, 30], DType::F32, route, sharding, &options)];
    let settings = &Settings { calls_function: true, offload, ..Settings::default() };
    let request =
        Request { tensors, present: &[true], irregular: &[], clip: &[], settings, world_size };
    let schedule = Schedule::new(request).unwrap();
    let plans = Vec::from_iter((0..world_size).map(|rank| schedule.plan(rank)));
    check(&plans).unwrap();
    let elements = |op: &Op| match &op.work {
        Work::Function(call) => call.count * call.d.rows * call.d.columns,
        Work::Product(_) | Work::Normalise(_) => panic!("{op:?}"),
        _ => 0,
    };
    assert_eq!(plans.iter().flat_map(|plan| &plan.ops).map(elements).sum::<usize>(), 6 * 17 * 30);
}
