"""Each finding's bad example raises it, and its good example trains with no finding of the kind."""

from pathlib import Path

import pytest
from kit_examples import CHECKS, bad_report, report_of, scope_of

import kit
from safepad.checks.reference import markdown

pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")


@pytest.mark.parametrize("check", CHECKS)
def test_the_bad_example_fires_and_the_good_one_does_not(check):
    bad = bad_report(check)
    found = kit.finding(bad, check.code)
    assert found.message and found.fix
    assert check.level.startswith(found.severity)
    assert set(kit.faults(bad)) <= {check.code, *["stop-masked"] * (check.code == "not-stopping")}
    good = report_of(scope_of(check.code, check.good))
    assert kit.faults(good) == {}
    assert check.code not in [one.code for one in good.findings]


def test_the_page_of_findings_is_current():
    page = Path(__file__).parents[2] / "docs" / "findings.md"
    assert page.read_text(encoding="utf-8") == markdown(), "Run `make docs`."
