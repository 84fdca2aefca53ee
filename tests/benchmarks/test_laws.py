"""The discovery suite's problems, and its rule for a solution."""

import numpy as np
import pytest

from benchmarks import laws
from benchmarks.suites.discovery import Problem, Run, summarise

LAW = laws.Law("test", "a*sin(2*pi*b)/(4*pi)", ("a", "b"), ((1, 3), (1, 3)))


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("0.0796*a*sin(2*pi*b)", True),
        ("a*sin(pi*b)*cos(pi*b)/(2*pi) + 0.01", True),
        ("0.0796*a*sin(6.28319*b) + 0.00001*b", True),
        ("0.0796*a*sin(6.28*b)", False),
        ("0.0796*a**1.002*sin(2*pi*b)", False),
        ("-a*sin(2*pi*b)/(4*pi)", False),
        ("0*a", False),
    ],
)
def test_the_rule_allows_a_constant_factor_or_offset_and_no_near_miss(text, right):
    assert laws.solves(LAW, LAW.parse(text)) == right


def test_every_problem_is_finite_and_has_the_stated_noise():
    problems = [*laws.feynman().values(), *map(laws.drawn, range(5))]
    assert len(problems) == 116 + 5
    for law in problems:
        (_, clean), (_, noisy) = law.table(2000, 0, 0), law.table(2000, 0.1, 0)
        assert np.std(noisy - clean) == pytest.approx(0.1 * np.sqrt(np.mean(clean**2)), rel=0.1)
    assert all(low < 0 < high for law in problems[116:] for low, high in law.ranges)


def test_the_summary_keeps_the_groups_apart():
    outcomes = [("odd", True, True), ("odd", True, False), ("even", True, False), ("even", False, False)]
    runs = [Run(Problem(g, LAW, 0.0, 0), ok, "", operon=peer, operon_front=peer) for g, ok, peer in outcomes]
    report = summarise([*runs, Run(Problem("drawn", LAW, 0.0, 0), False, "")])
    assert report.tables[0].rows[0][:5] == ("0%", 75, 100, 50, 25)
    assert [check.value for check in report.checks[:3]] == [75, 3, 0]
