"""Two processes under `accelerate launch`: over gloo on the CPU, and over NCCL on a GPU."""

import pytest
import two_ranks
from launching import assert_passed, launch

LAUNCHED = {}


@pytest.mark.parametrize("case", [*(it.__name__ for it in two_ranks.CASES), "the end"])
def test_on_two_ranks(device, case, tmp_path):
    if device not in LAUNCHED:
        LAUNCHED[device] = launch(two_ranks.__file__, ["--multi_gpu"], device, tmp_path)
        print(LAUNCHED[device][0].stdout)
    finished, _ = LAUNCHED[device]
    if case == "the end":
        assert finished.returncode == 0, finished.stderr[-6000:]
    else:
        assert_passed(LAUNCHED[device], case)
