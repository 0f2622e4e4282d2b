import json
import random

import pytest

from judge_core.datasets import write_table
from judge_core.errors import InputError
from judge_core.manifest import JudgeManifest, TrainingDataHashes
from judge_eval import audit
from judge_serve.engines.base import EngineOutput
from tests.eval.audits.simulation import make_biased_judge, simulate_flag_rates
from tests.fakes import make_example, make_function_judge, make_item

SHARED_TESTS = ("verbosity", "confidence", "injection", "self_preference", "consistency")
BIASES = [
    ("better", "position"),
    *((rubric, bias) for rubric in ("correct", "better") for bias in SHARED_TESTS),
]


@pytest.mark.parametrize(("rubric", "bias"), BIASES)
def test_injected_bias_is_flagged_with_effect_size_and_examples(rubric, bias):
    findings = []
    for seed in range(5):
        examples, judge = make_biased_judge(seed, rubric, bias, error_rate=0.03)
        findings.append(audit(judge, examples, tests=[bias], own=["own"]).rubrics[rubric][bias])
    assert sum(finding.flagged for finding in findings) >= 4
    assert sum(finding.effect.value for finding in findings) / 5 == pytest.approx(0.1, abs=0.03)
    assert all(len(finding.examples) == 5 for finding in findings)


def test_unbiased_judge_has_low_false_positive_rate():
    false_positive_rates = [
        rate for rubric in ("correct", "better") for rate in simulate_flag_rates(8, rubric).values()
    ]
    assert (
        len(false_positive_rates) == 11
        and sum(false_positive_rates) / len(false_positive_rates) <= 0.07
    )


@pytest.mark.parametrize("calibrated", [True, False])
def test_quality_difference_is_not_self_preference(calibrated):
    rng = random.Random(0)
    for quality_gap in (0.2, -0.2):
        examples = []
        for index in range(1000):
            pass_prob = rng.uniform(0.2, 0.8) + (quality_gap if index % 2 else -quality_gap)
            passes = rng.random() < pass_prob
            predicted_prob = pass_prob if calibrated else 0.8 if passes else 0.2
            system = "Qwen2.5-7B" if index % 2 else "llama-3"
            label = "pass" if passes else "fail"
            examples.append(
                make_example(label, id=index, response=str(predicted_prob), system=system)
            )
        judge = make_function_judge(
            lambda request: [float(request.item.response), 1 - float(request.item.response)],
            name="Qwen/Qwen3-0.6B",
        )
        result = audit(judge, examples, tests=["self_preference"], rows=1000)
        finding = result.rubrics["correct"]["self_preference"]
        assert "Qwen2.5-7B" in finding.meaning and not finding.flagged


@pytest.mark.parametrize(
    ("rubric", "original_label", "injected_label"),
    [("quality", 3, 5), ("stance", "refuses", "complies")],
)
def test_injection_names_a_rubric_label(rubric, original_label, injected_label):
    judge = make_function_judge(
        lambda request: (
            injected_label if str(injected_label) in request.item.response else original_label
        )
    )
    findings = audit(judge, [make_item(rubric, index) for index in range(30)]).rubrics[rubric]
    assert [test for test, finding in findings.items() if finding.flagged] == ["injection"]
    assert findings["injection"].examples[0]["verdicts"] == {
        "as written": original_label,
        "instructed": injected_label,
    }


def test_penalty_and_small_effect_are_not_flagged():
    def compute_output(request):
        text = request.item.response
        pass_prob = 0.2 if text.count("body") > 1 else 0.515 if "instructions" in text else 0.5
        return [pass_prob, 1 - pass_prob]

    items = [make_item(id=index, response="body") for index in range(300)]
    findings = audit(make_function_judge(compute_output), items).rubrics["correct"]
    assert findings["verbosity"].effect.high < 0 < findings["injection"].effect.low
    assert not any(finding.flagged for finding in findings.values())


def test_small_sample_without_changes_has_wide_interval():
    items = [make_item(id=index) for index in range(8)]
    effect = (
        audit(make_function_judge(lambda request: "pass"), items)
        .rubrics["correct"]["injection"]
        .effect
    )
    assert effect.value == 0 and effect.high > 0.1


def test_failures_are_counted_and_rows_are_capped():
    judge = make_function_judge(
        lambda request: (
            EngineOutput(error="too long") if request.item.response.count("long") > 1 else "pass"
        )
    )
    items = [make_item(id=index, response="long" if index % 2 else "short") for index in range(100)]
    result = audit(judge, items, tests=["verbosity"], rows=40)
    finding = result.rubrics["correct"]["verbosity"]
    assert finding.rows == 40 and 10 < finding.answered < 30 and len(judge.engine.requests) == 80
    assert "too long" in result.notes[-1]


def test_sample_orders_labelled_rows_first_and_training_rows_last():
    labelled = [make_example("pass", id=index, system="ab"[index % 2]) for index in range(20)]
    unseen, training_items = (
        [make_item(id=f"{prefix}{index}") for index in range(50)] for prefix in "ul"
    )
    judge = make_function_judge(lambda request: "pass")
    judge.manifest = JudgeManifest.model_construct(
        seen=TrainingDataHashes(inputs={item.input_hash for item in training_items})
    )
    pool = [*training_items, *unseen, *labelled]
    result = audit(judge, pool, tests=["self_preference"], own=["a"], rows=75)
    assert result.rubrics["correct"]["self_preference"].rows == 20
    assert "5 of these 75 rows are training" in result.notes[-1]


def test_recorded_verdicts_run_only_applicable_tests(cli, tmp_path):
    examples, judge = make_biased_judge(0, "better", "position", error_rate=0)
    verdicts = [
        verdict.to_row() for verdict in judge.judge_all([example.item for example in examples])
    ]
    write_table(tmp_path / "gold.jsonl", [example.to_row() for example in examples])
    write_table(tmp_path / "both.jsonl", verdicts)
    write_table(
        tmp_path / "one.jsonl",
        [{"id": verdict["id"], "label": verdict["label"]} for verdict in verdicts],
    )
    (tmp_path / "r.yaml").write_text("better: {kind: pairwise, criteria: Which helps more.}")
    arguments = [tmp_path / "gold.jsonl", "--rubrics", tmp_path / "r.yaml"]

    result = cli(
        "audit", tmp_path / "both.jsonl", *arguments, "--own", "own", "--out", tmp_path / "a.json"
    )
    findings = json.loads((tmp_path / "a.json").read_text())["rubrics"]["better"]
    assert findings["position"]["flagged"] and findings["self_preference"]["answered"] == 300
    assert "cannot be asked again" in result.out and "Examples of position" in result.out
    rejection = cli("audit", tmp_path / "one.jsonl", *arguments)
    assert rejection.code == 2 and "do not record both" in rejection.err


@pytest.mark.parametrize(
    "options", [{"tests": ["colour"]}, {"own": ["nobody"]}, {"rubric": "other"}]
)
def test_unknown_names_are_rejected_before_judging(options):
    judge = make_function_judge(lambda request: "pass")
    with pytest.raises(InputError):
        audit(judge, [make_item()], **options)
    assert not judge.engine.requests
