//! Every rank's block against what PyTorch 2.11's FSDP2 and DTensor gave it.

use orthostep::*;
use rstest::rstest;
use serde_json::{Value, json};

use crate::support::*;

fn blocks(sharding: &Sharding, shape: &[usize]) -> Value {
    let of_rank = |rank| match sharding.block(shape, rank).unwrap() {
        Block::Box(ranges) if ranges.iter().any(|range| range.is_empty()) => Value::Null,
        Block::Box(ranges) => ranges.iter().map(|range| json!([range.start, range.end])).collect(),
        other => panic!("{other:?}"),
    };
    (0..sharding.world_size()).map(of_rank).collect()
}

#[test]
fn placements_and_named_layouts_give_pytorchs_blocks() {
    let cases: Vec<Value> =
        serde_json::from_str(include_str!("../data/dtensor-layouts.json")).unwrap();
    assert_eq!(cases.len(), 21);
    for case in cases {
        let [shape, mesh]: [Vec<usize>; 2] =
            ["shape", "mesh"].map(|key| serde_json::from_value(case[key].clone()).unwrap());
        let placement = |given: &Value| match ["shard", "strided_shard", "split_factor"]
            .map(|key| given[key].as_u64().map(|n| n as usize))
        {
            [Some(dimension), ..] => Placement::Shard(dimension),
            [_, Some(dimension), Some(split_factor)] => {
                Placement::StridedShard { dimension, split_factor }
            }
            _ => Placement::Replicate,
        };
        let placements: Vec<Placement> =
            case["placements"].as_array().unwrap().iter().map(placement).collect();
        let given = Sharding::new(&mesh, &placements).unwrap();
        assert_eq!(blocks(&given, &shape), case["ranks"], "{case}");

        let name = match (shape.len(), placements.last()) {
            (3, _) => "experts.w1",
            (_, Some(Placement::Shard(1))) => "attention.wo.weight",
            _ => "attention.wq.weight",
        };
        let layout: Layout = case["layout"].as_str().unwrap().parse().unwrap();
        assert_eq!(
            layout.sharding(name, &shape, &Routing::default().route(name, &shape).0),
            Ok(given),
            "{case}"
        );
    }
}

#[test]
fn stages_split_the_layers_that_are_present() {
    let names = [
        "tok_embeddings.weight",
        "layers.2.w",
        "layers.7.w",
        "layers.7.experts.0.w",
        "layers.10.w",
        "norm.weight",
        "output.weight",
    ];
    let stages = |layout: &str| layout.parse::<Layout>().unwrap().assign_stages(&names);
    assert_eq!(stages("pp2_fsdp2"), [0, 0, 0, 0, 1, 1, 1]);
    assert_eq!(stages("pp5_dp1"), [0, 0, 1, 1, 2, 4, 4]);
}

#[rstest]
#[case("", "is not one of")]
#[case("fsdp", "needs a number")]
#[case("fsdp0", "from 1 to")]
#[case("hsdp8", "hsdpRxS")]
#[case("fsdp8_ep3", "ep divides")]
#[case("dp8_ep2", "needs fsdp or hsdp")]
#[case("zero4_tp2", "flattens")]
#[case("fsdp2_tp2_ep2", "is not one of")]
#[case("pp16384_fsdp16384", "more than 16384 ranks")]
fn impossible_names_are_refused(#[case] name: &str, #[case] reason: &str) {
    assert_refused(name.parse::<Layout>(), &[name, reason]);
}

#[test]
fn impossible_meshes_are_refused() {
    use Placement::*;
    assert_refused(Sharding::new(&[2, 2], &[Replicate]), &["one placement"]);
    assert_refused(Sharding::new(&[0], &[Replicate]), &["from 1 to"]);
    assert_refused(Sharding::new(&[2, 2], &[Flat, Shard(0)]), &["Flat"]);
    assert_refused(
        Sharding::new(&[2, 2], &[StridedShard { dimension: 0, split_factor: 3 }, Shard(0)]),
        &["3 ways"],
    );
    assert_refused(
        Sharding::new(&[2], &[Shard(0)]).unwrap().with_ranks(&[1, 1]),
        &["each rank once"],
    );
}
