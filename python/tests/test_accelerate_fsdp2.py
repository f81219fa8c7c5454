"""accelerate's own FSDP2 launch, which builds the optimizer before it shards."""

from pathlib import Path

from launching import assert_passed, launch

FLAGS = {
    "--fsdp_version": "2",
    "--fsdp_reshard_after_forward": "true",
    "--fsdp_state_dict_type": "SHARDED_STATE_DICT",
    "--fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "--fsdp_transformer_layer_cls_to_wrap": "Layer",
}


def test_it_resumes_and_no_rank_holds_the_unsharded_state(device, tmp_path):
    flags = ["--use_fsdp", *(word for flag in FLAGS.items() for word in flag)]
    launched = launch(Path(__file__).with_name("accelerate_ranks.py"), flags, device, tmp_path)
    print(launched[0].stdout)
    assert_passed(launched, "fsdp2_resumes_and_never_holds_the_unsharded_state")
    assert launched[0].returncode == 0, launched[0].stderr[-6000:]
