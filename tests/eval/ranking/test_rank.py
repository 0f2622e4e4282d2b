import json
import math
import random
from collections import Counter

import choix
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from judge_core.datasets import read_examples, read_items
from judge_core.errors import EngineError, InputError
from judge_core.schema.rubric import load_rubrics
from judge_eval import rank
from judge_eval.ranking.bradley_terry import Comparisons
from judge_eval.ranking.leaderboard import build_leaderboard
from judge_serve.engines.base import EngineOutput
from tests.eval.ranking.simulation import simulate_rank_coverage
from tests.fakes import RUBRICS, make_example, make_function_judge

PAIRWISE = {"better": RUBRICS["better"]}


def make_pair_examples(results):
    """`results` maps "ab" to the wins, ties and losses of a against b."""
    rows = [
        (pair, label)
        for pair, counts in results.items()
        for label, count in zip(("A", "tie", "B"), counts, strict=True)
        for _ in range(count)
    ]
    return [
        make_example(label, "better", index, system_a=a, system_b=b)
        for index, ((a, b), label) in enumerate(rows)
    ]


def rank_by_labels(examples):
    leaderboard = (
        rank(labels=examples, rubrics=RUBRICS).rubrics[examples[0].item.rubric.name].labels
    )
    return {row.system: row for row in leaderboard.standings}


def assert_matches_choix(examples):
    entries = rank_by_labels(examples)
    indices = {name: index for index, name in enumerate(entries)}
    data = []
    for example in examples:
        a, b = indices[example.item.system_a], indices[example.item.system_b]
        data += {"A": [(a, b)] * 2, "B": [(b, a)] * 2}.get(example.gold_label, [(a, b), (b, a)])
    expected = 1000 + 400 / math.log(10) * choix.ilsr_pairwise(len(indices), data, tol=1e-10)
    assert [row.rating.value for row in entries.values()] == pytest.approx(expected, abs=0.01)
    return list(entries)


def test_ratings_match_choix():
    results = {"ab": (12, 3, 5), "bc": (9, 6, 7), "ca": (2, 1, 14), "dc": (4, 2, 4)}
    assert assert_matches_choix(make_pair_examples(results))[0] == "a"


def test_pandalm_annotator_ratings_match_choix(public_sets):
    directory = public_sets / "pandalm"
    rubrics = load_rubrics(directory / "rubrics.yaml")
    examples = [
        example
        for split in ("train", "test")
        for example in read_examples(directory / f"{split}.jsonl", rubrics)
    ]
    order = ["llama-7b", "pythia-6.9b", "bloom-7b", "opt-7b", "cerebras-gpt-6.7B"]
    assert assert_matches_choix(examples) == order


def test_intervals_cover_truth():
    assert all(0.91 <= coverage <= 0.99 for coverage in simulate_rank_coverage(120).values())


def test_unbeaten_system_has_open_interval():
    entries = rank_by_labels(
        make_pair_examples({"ab": (20, 0, 0), "bc": (12, 0, 8), "cd": (9, 0, 0)})
    )
    assert list(entries) == list("abcd")
    assert entries["a"].rating.high is None and entries["a"].rating.low > entries["b"].rating.value
    assert entries["d"].rating.low is None and entries["d"].rating.high is not None
    assert entries["b"].rating.value - entries["c"].rating.value == pytest.approx(
        400 * math.log10(1.5)
    )


def test_disconnected_systems_are_in_separate_components(capsys):
    result = rank(labels=make_pair_examples({"ab": (6, 0, 4), "cd": (9, 0, 1)}), rubrics=RUBRICS)
    ranks = {
        row.system: (row.league, row.rank) for row in result.rubrics["better"].labels.standings
    }
    assert ranks == {"a": (1, 1), "b": (1, 2), "c": (2, 1), "d": (2, 2)}
    result.show()
    assert "No comparison links these 2 connected components" in capsys.readouterr().out


def test_all_ties_share_rank_with_positive_interval_width():
    entries = rank_by_labels(make_pair_examples({"ab": (0, 10, 0)}))
    assert entries["a"].rank == entries["b"].rank == 1
    assert entries["a"].rating.low < 1000 < entries["a"].rating.high


@given(
    st.lists(
        st.tuples(st.integers(0, 4), st.integers(1, 4), st.sampled_from([0, 0.5, 1])), min_size=1
    )
)
def test_ratings_are_finite_and_position_invariant(rows):
    a, offset, outcome = map(np.array, zip(*rows, strict=True))
    b, groups = (a + offset) % 5, np.arange(len(rows))
    length_a, length_b = 1 + 2 * outcome, 3 - 2 * outcome
    ratings, swapped_ratings = (
        {row.system: row.rating.value for row in build_leaderboard(data, "vwxyz").standings}
        for data in (
            Comparisons(a, b, outcome, length_a, length_b, groups),
            Comparisons(b, a, 1 - outcome, length_b, length_a, groups),
        )
    )
    assert ratings == pytest.approx(swapped_ratings) and all(map(math.isfinite, ratings.values()))


def test_length_control_removes_length_only_advantage():
    rng, examples = random.Random(0), []
    for index in range(1500):
        a, b = rng.randint(40, 300), rng.randint(20, 180)
        label = "A" if rng.random() < 1 / (1 + math.exp(-4 * (a - b) / (a + b))) else "B"
        texts = {"response_a": "x" * a, "response_b": "x" * b}
        examples.append(
            make_example(label, "better", index, system_a="long", system_b="short", **texts)
        )
    verbose_entry = rank_by_labels(examples)["long"]
    assert verbose_entry.win_rate.low > 0.6
    assert (
        verbose_entry.length_controlled_win_rate.low
        < 0.5
        < verbose_entry.length_controlled_win_rate.high
    )


def make_outputs(systems, inputs):
    rng = random.Random(0)
    return [
        {
            "input": f"q{index}",
            "system": f"s{system_index}",
            "response": f"{system_index + rng.gauss(0, 1.5):+.3f}",
        }
        for index in range(inputs)
        for system_index in range(systems)
    ]


def prefer_higher_value(request):
    a, b = map(float, request.item.responses)
    return "A" if a > b else "B"


def test_schedule_recovers_order_from_subset_of_pairs(tmp_path):
    judge = make_function_judge(prefer_higher_value, PAIRWISE)
    leaderboard = (
        rank(judge, make_outputs(8, 150), save_pairs=tmp_path / "p.jsonl").rubrics["better"].judge
    )
    assert [row.system for row in leaderboard.standings] == [
        f"s{system_index}" for system_index in range(7, -1, -1)
    ]
    assert leaderboard.comparisons == 150 * 7 == len(judge.engine.requests) / 2
    pairs = read_items(tmp_path / "p.jsonl", PAIRWISE)
    assert len(Counter(frozenset((pair.system_a, pair.system_b)) for pair in pairs)) == 28
    exhaustive = rank(judge, make_outputs(4, 10), pairs_per_input=99).rubrics["better"].judge
    assert exhaustive.comparisons == 10 * 6


def test_failed_verdicts_are_counted_but_not_scored():
    def compute_output(request):
        failing = "s0" in (request.item.system_a, request.item.system_b)
        return EngineOutput(error="down") if failing else prefer_higher_value(request)

    result = rank(
        make_function_judge(compute_output, PAIRWISE), make_outputs(3, 20), pairs_per_input=3
    )
    leaderboard = result.rubrics["better"].judge
    assert (leaderboard.comparisons, leaderboard.decided, leaderboard.unranked) == (60, 20, ["s0"])
    assert "40 of 60 verdicts failed" in result.notes[0]


def test_scores_are_compared_per_input():
    scores = [("a", 4), ("b", 2), ("c", 2)]
    examples = [
        make_example(score, "quality", f"{index}{system}", input=f"q{index}", system=system)
        for index in range(5)
        for system, score in scores
    ]
    entries = rank_by_labels(examples)
    assert [(row.wins, row.ties, row.losses) for row in entries.values()] == [
        (10, 0, 0),
        *[(0, 5, 5)] * 2,
    ]


def test_targeted_rows_do_not_affect_label_ranking():
    random_examples = make_pair_examples({"ab": (6, 0, 4)})
    fields = {"system_a": "a", "system_b": "b", "extra": {"picked_as": "unsure"}}
    targeted = [make_example("B", "better", f"p{index}", **fields) for index in range(9)]
    assert rank_by_labels(random_examples + targeted) == rank_by_labels(random_examples)


def test_failed_ranking_does_not_save_pairs(tmp_path):
    def raise_engine_error(request):
        raise EngineError("down")

    with pytest.raises(EngineError):
        rank(
            make_function_judge(raise_engine_error, PAIRWISE),
            make_outputs(2, 5),
            save_pairs=tmp_path / "p.csv",
        )
    rank(
        make_function_judge(prefer_higher_value, PAIRWISE),
        make_outputs(2, 5),
        save_pairs=tmp_path / "p.csv",
    )
    assert len(read_items(tmp_path / "p.csv", PAIRWISE)) == 5


def test_saved_pairs_are_never_overwritten(tmp_path):
    pairs, judge = tmp_path / "pairs.csv", make_function_judge(prefer_higher_value, PAIRWISE)
    with pytest.raises(InputError, match="two outputs"):
        rank(judge, make_outputs(2, 5), save_pairs=pairs, out=pairs)
    pairs.write_text("labels")
    with pytest.raises(InputError, match="exists"):
        rank(judge, make_outputs(2, 5), save_pairs=pairs, overwrite=True)
    assert pairs.read_text() == "labels" and not judge.engine.requests


def test_command_reports_rank_agreement(cli, tmp_path):
    examples = make_pair_examples({"ab": (8, 0, 2), "bc": (7, 0, 3), "ac": (9, 0, 1)})
    predicted = [
        example.swap_responses() if example.item.system_a == "b" else example
        for example in examples
    ]
    verdicts = [{"id": example.item.id, "label": example.label} for example in predicted]
    for name, lines in (
        ("gold", [example.to_row() for example in examples]),
        ("verdicts", verdicts),
    ):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "r.yaml").write_text("better: {kind: pairwise, criteria: Better.}")
    arguments = ["--labels", tmp_path / "gold.jsonl", "--rubrics", tmp_path / "r.yaml"]
    result = cli("rank", tmp_path / "verdicts.jsonl", *arguments, "--out", tmp_path / "out.json")
    assert "The labels put b above c" in result.out
    agreement = json.loads((tmp_path / "out.json").read_text())["rubrics"]["better"]["agreement"]
    assert agreement["kendall"] == pytest.approx(1 / 3)
    assert cli("rank", tmp_path / "gold.jsonl").code == 2


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([make_example("A", "better")], "has no system name"),
        (make_pair_examples({"aa": (1, 0, 0)}), "2 to 500 systems"),
        ([make_example("refuses", "stance", system="a")], "unordered"),
        ([make_example(1, "quality", index, system=index) for index in "ab"], "share their input"),
    ],
)
def test_unrankable_rows_are_rejected(examples, message):
    with pytest.raises(InputError, match=message):
        rank(labels=examples, rubrics=RUBRICS)
