"""Prints each benchmark's speedup over its group's baseline, measured in the same run.

Group cases with `@pytest.mark.benchmark(group=...)`, and put "plain" in the baseline's name.
`--benchmark-timer=time.process_time` measures CPU time on a busy machine. Optional keys of
`benchmark.extra_info`: "peak_mb" is also compared with the baseline, "calls" is the number of calls
per timing, and "first_call_seconds" is printed.
"""

from collections import defaultdict

import pytest

_results_by_group = defaultdict(dict)


@pytest.fixture(autouse=True)
def _record_benchmark_result(request):
    benchmark = "benchmark" in request.fixturenames and request.getfixturevalue("benchmark")
    yield
    if benchmark and benchmark.stats is not None:
        seconds = benchmark.stats.stats.median / benchmark.extra_info.get("calls", 1)
        result = seconds, benchmark.extra_info
        _results_by_group[benchmark.group][request.node.name] = result


def pytest_terminal_summary(terminalreporter):
    if _results_by_group:
        terminalreporter.section("ratios to the plain implementation (medians)")
    for group, cases in _results_by_group.items():
        baseline_name = next((name for name in cases if "plain" in name), None)
        if baseline_name is None:
            continue
        baseline_seconds, baseline_info = cases[baseline_name]
        for name, (seconds, extra_info) in cases.items():
            line = f"{group}: {name}: {seconds:.3g} s, {baseline_seconds / seconds:.1f}x"
            if (peak_mb := extra_info.get("peak_mb")) and (
                baseline_peak_mb := baseline_info.get("peak_mb")
            ):
                line += f"; peak {peak_mb:,.0f} MB, {peak_mb / baseline_peak_mb:.0%}"
            if first_call_seconds := extra_info.get("first_call_seconds"):
                line += f"; the first call took {first_call_seconds:.0f} s"
            terminalreporter.line(line)
