"""The manual's table of promises names only tests that exist."""

import re

from harness.programs import ROOT


def test_every_promise_names_real_tests():
    page = (ROOT / "docs" / "reliability.md").read_text()
    rows = re.findall(r"^\| (\d+) \|.*\|(.*)\|$", page, re.MULTILINE)
    assert [int(number) for number, _ in rows] == list(range(1, 29))
    files = [*ROOT.glob("tests/system/test_*.py"), *ROOT.glob("tests/unit/*/test_*.c")]
    code = "\n".join(file.read_text() for file in files)
    tests = set(re.findall(r"^(?:def test_|static void )(\w+)\(", code, re.MULTILINE))
    for number, cell in rows:
        named = set(re.findall(r"`(\w+)`", cell))
        assert named, f"promise {number} has no test"
        assert named <= tests, f"promise {number}: {named - tests}"
