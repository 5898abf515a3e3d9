"""Prints the reward, from 0 to 1, for the JSON report of an evaluation in which every case has passed."""

import json
import math
import sys
from typing import Any

# Less than this is the timer's noise, for which a copy of the baseline must not be paid.
LEAST_SPEEDUP = 1.05
SHORTEST_BOUND_US = 1e-3


def reward(cases: list[dict[str, Any]], has_baseline: bool) -> float:
    timed = [case for case in cases if case["time_us"]]
    if not timed:
        return 1
    if not has_baseline:
        return math.prod(min(case["share_of_bound"], 1) ** (1 / len(timed)) for case in timed)
    # A solution can make the baseline fail, as by keeping all the memory.
    if not all(case["baseline"] for case in timed):
        return 0
    gained = possible = 0.0
    for case in timed:
        start = case["baseline"]["median_us"] / LEAST_SPEEDUP
        # A baseline that is at the bound already must be beaten all the same.
        end = min(max(case["bound_us"], SHORTEST_BOUND_US), start / LEAST_SPEEDUP)
        gained += math.log(start / max(case["time_us"], end))
        possible += math.log(start / end)
    return max(gained / possible, 0)


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as file:
        report = json.load(file)
    print(reward(report["cases"], report["task"]["baseline"] != "none"))
