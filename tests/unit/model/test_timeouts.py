import os
import subprocess
import sys

import pytest

from berth.model.timeouts import VARIABLE, read_factor


@pytest.mark.parametrize(("factor", "expected"), [("", "300.0"), ("2.5", "750.0")])
def test_the_factor_stretches_inner_timeouts(factor, expected):
    program = "from berth.model.link.messages import CHECKPOINT_TIMEOUT_S as s; print(s)"
    said = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {VARIABLE: factor}, text=True)
    assert said.strip() == expected


@pytest.mark.parametrize("text", ["0.5", "-1", "101", "nan", "inf", "slow"])
def test_a_factor_that_makes_no_sense_is_refused(text):
    with pytest.raises(SystemExit, match="a number from 1 to 100"):
        read_factor(text)
