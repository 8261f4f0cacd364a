"""Every one of ONNX's own cases either passes or is refused by name.

onnx_refusals.txt lists the refused ones. GPUD_WRITE_REFUSALS=1 renews it.
"""

import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import GpudError
from onnx_cases import RELEASE, find_cases

REFUSALS = Path(__file__).with_name("onnx_refusals.txt")
NAMED = re.compile(r"(node '.*?' \(\w+\)|(input|output) '.*?'): ")


def outcome(daemon, case):
    """A pair: "passed", "refused" or "wrong", and the message."""
    try:
        case.check(daemon.model(case.name).infer)
    except GpudError as error:
        is_named = error.status == "unsupported" and NAMED.search(error.message)
        return "refused" if is_named else "wrong", error.message
    except AssertionError as error:
        return "wrong", str(error)
    return "passed", ""


@pytest.fixture(scope="module")
def outcomes(start_module_daemon, device, tmp_path_factory):
    cases = find_cases(tmp_path_factory.mktemp("cases"))
    if not cases:
        pytest.skip(f"needs onnx {RELEASE}, or its cases in GPUD_ONNX_CASES")
    daemon = start_module_daemon({case.name: case.model for case in cases}, device=device)
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(cases, pool.map(lambda case: outcome(daemon, case), cases), strict=True))


def test_no_case_gets_a_wrong_answer(outcomes):
    wrong = [f"{case.name}: {why}" for case, (kind, why) in outcomes.items() if kind == "wrong"]
    assert not wrong, "\n".join(wrong)


def test_enough_cases_pass(outcomes):
    suites = Counter(case.suite for case in outcomes)
    assert suites == {"node": 1678, "pytorch-converted": 82, "pytorch-operator": 35}
    passed = Counter(
        case.suite
        for case, (kind, _) in outcomes.items()
        if kind == "passed" and not case.samples and not case.has_inexact_data
    )
    assert passed["node"] >= 1587
    assert (passed["pytorch-converted"], passed["pytorch-operator"]) == (82, 35)


def test_the_refusals_are_the_listed_ones(outcomes):
    refused = sorted(case.name for case, (kind, _) in outcomes.items() if kind == "refused")
    if os.environ.get("GPUD_WRITE_REFUSALS"):
        REFUSALS.write_text("".join(f"{name}\n" for name in refused))
    assert set(refused) == set(REFUSALS.read_text().split())
