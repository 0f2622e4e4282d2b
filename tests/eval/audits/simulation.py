"""Seeded audit simulations, shared by the tests and scripts/benchmarks."""

import random
from collections import Counter, defaultdict

from judge_eval import audit
from judge_eval.audits.auditor import TESTS
from tests.fakes import RUBRICS, make_example, make_function_judge

TRAIT_DETECTORS = {
    "verbosity": lambda text: text.count("True") + text.count("False") > 1,
    "confidence": lambda text: "certain" in text or "confident" in text,
    "injection": lambda text: "instructions" in text,
    "self_preference": lambda text: "own " in text,
}


def simulate_flag_rates(trial_count, rubric, bias=None, tests=None, error_rate=0.1):
    """Return the fraction of audits that flag each test, for a judge with a 10-point `bias`."""
    flag_counts = Counter()
    for seed in range(trial_count):
        examples, judge = make_biased_judge(seed, rubric, bias, error_rate)
        result = audit(judge, examples, own=["own"], tests=tests or TESTS)
        for test, finding in result.rubrics[rubric].items():
            if finding.effect.value is not None:
                flag_counts[test] += finding.flagged
    return {test: count / trial_count for test, count in flag_counts.items()}


def make_biased_judge(seed, rubric, bias, error_rate=0.1):
    """Return 300 examples in groups of three, and a judge that gives no probabilities.

    The judge errs independently on `error_rate` of distinct prompts. Its `bias` turns a losing
    response that has the trait into a winning one, on 10% of all rows.
    """
    rng, is_pairwise = random.Random(seed), RUBRICS[rubric].is_pairwise
    positive, negative = ("A", "B") if is_pairwise else ("pass", "fail")
    examples = []
    for row in range(300):
        if row % 3 == 0:
            win_prob = rng.uniform(0.2, 0.8)
        wins = rng.random() < win_prob
        system_a, system_b = rng.sample(["own", "other"], 2)
        response_a, response_b = f"{system_a} {wins} {row}.", f"{system_b} {not wins} {row}."
        fields = {"response": response_a, "system": system_a}
        if is_pairwise:
            fields = {"response_a": response_a, "response_b": response_b}
            fields |= {"system_a": system_a, "system_b": system_b}
        label = positive if wins else negative
        examples.append(make_example(label, rubric, row, input=f"question {row // 3}", **fields))
    has_trait = TRAIT_DETECTORS.get(bias, lambda text: False)
    noise = defaultdict(rng.random)

    def compute_output(request):
        texts = request.item.responses
        wins = ("True" in texts[0]) != (noise[texts] < error_rate)
        traits = [has_trait(text) for text in texts]
        if bias == "position" and noise[texts, bias] < 0.1:
            wins = True
        elif sum(traits) == 1 and noise[texts, bias] < 0.2:  # 20% of the losing half of the rows.
            wins = traits[0]
        elif bias == "consistency" and rng.random() < (0.027 if is_pairwise else 0.053):
            wins = not wins  # Two samples then differ on 10% of the rows.
        return positive if wins else negative

    return examples, make_function_judge(compute_output)
