import pytest
from support.programs import CASES, FAILURES
from support.symbolic import known_and_unknown, unknown

import ovl_tf as ovl

cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
failures = pytest.mark.parametrize("case", FAILURES, ids=lambda case: case.name)


@cases
@pytest.mark.parametrize("target", ["python", "cpp"])
def test_result(case, target):
    case.verify(ovl.evaluate(case.apply(), target))


@pytest.mark.parametrize(
    "case", [c for c in CASES if "arithmetic_" not in c.name], ids=lambda case: case.name
)
def test_unknown_sizes_without_vectors_or_with(case):
    handle = case.operator(*map(unknown, case.inputs))
    case.verify(ovl.evaluate(handle, "python"))
    case.verify(ovl.evaluate(handle))
    case.verify(ovl.evaluate(handle, opt_level=len(case.name) % 2))


@failures
@pytest.mark.parametrize("target", ["python", "cpp"])
@known_and_unknown
def test_failure(case, target, wrap):
    with pytest.raises(case.error, match=case.pattern):
        ovl.evaluate(case.operator(*map(wrap, case.inputs)), target)
