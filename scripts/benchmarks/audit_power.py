"""Measure the power of `judge audit` for a 10-point bias on 300 rows, and its false positive rate.

    python -m scripts.benchmarks.audit_power [TRIALS [ERROR_RATE [TEST...]]]

ERROR_RATE is the fraction of prompts that the simulated judge gets wrong: 0.1 by default.
"""

import sys

from tests.eval.audits.simulation import simulate_flag_rates

trial_count = int(sys.argv[1]) if len(sys.argv) > 1 else 400
error_rate = float(sys.argv[2]) if len(sys.argv) > 2 else 0.1
for rubric, kind in (("correct", "pass/fail"), ("better", "pairs")):
    false_positive_rates = simulate_flag_rates(trial_count, rubric, None, sys.argv[3:], error_rate)
    for test, rate in false_positive_rates.items():
        power = simulate_flag_rates(trial_count, rubric, test, [test], error_rate)[test]
        print(f"{kind}, {test}: biased {power:.1%}, unbiased {rate:.1%}", flush=True)
