"""What importing ovl_tf loads. `make lint` checks which way its own imports point."""

import re

from support.processes import run_python


def test_the_cpu_needs_no_tensorflow_no_cuda_module_and_no_ml_dtypes():
    code = """if True:
        import sys
        sys.modules["ml_dtypes"] = None
        import numpy as np, ovl_tf as ovl
        x = np.float16([[0, 9, 0, 0]])
        assert ovl.evaluate(ovl.stdops.lstm(x, x[:, :1], forget_bias=ovl.epsilon(ovl.float16)))
        ovl.check_gradient(ovl.stdops.neg, [1.0])
        print(*sys.modules)
    """
    assert re.findall(r"(?<!\S)(?:tensorflow|keras|\S*cuda)\S*", run_python(code)) == []
