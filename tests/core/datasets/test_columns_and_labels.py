"""Column mapping and label parsing."""

import json

import pytest

from judge_core.datasets import parse_label, read_examples, read_items
from judge_core.errors import InputError
from judge_core.schema.rubric import Message, load_rubrics

ROW = {"prompt": "q", "answer": "a"}
PAIR = {"prompt": "q", "answer_a": "a", "answer_b": "b"}
USER_TURN, ASSISTANT_TURN = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}


@pytest.mark.parametrize(
    ("rubric", "label", "spellings"),
    [
        ("ok", "pass", ["Pass", " PASS ", "yes", "TRUE", True, 1, 1.0, ["pass"], "Pass - clear"]),
        ("ok", "fail", ["Failed", "N", False, "0", "Fail: wrong date", "fail (see notes)"]),
        (
            "ok",
            None,
            ["", " ", "nan", float("nan"), "N/A", None, [], "N/A (off topic)", "n/a - 2 replies"],
        ),
        ("tone", 4, ["4", 4.0, "4,0", "4.0E+00", "4/5", "\N{FULLWIDTH DIGIT FOUR}"]),
        ("tone", 4, ["4 - Good", "4 (good)", "4: good", "4. Good", "4 = good", "4 stars", [4]]),
        ("tone", 3.5, ["3,5", 3.5]),
        ("stance", "none", ["None"]),
        ("stance", "Firm refusal", ["firm_refusal", "FIRM  REFUSAL"]),
        ("better", "A", ["a", "Response A", "model_a", "Output (a)", "Response 1"]),
        ("better", "tie", ["Tie", "tie (bothbad)", "Both bad"]),
    ],
)
def test_label_spellings(get_rubrics, rubric, label, spellings):
    assert {parse_label(value, get_rubrics()[rubric]) for value in spellings} == {label}


@pytest.mark.parametrize(
    ("rubric", "value"),
    [
        ("tone", 6),
        ("tone", "4/10"),
        ("tone", True),
        ("ok", 2),
        ("ok", "pass?"),
        ("ok", ["pass", "fail"]),
        ("tone", "4 - 5"),
        ("tone", "4 (out of 10)"),
        ("ok", "Correct: no"),
        ("ok", "pass - fail"),
        ("better", "A - worse"),
    ],
)
def test_invalid_label_is_rejected(get_rubrics, rubric, value):
    with pytest.raises(InputError):
        parse_label(value, get_rubrics()[rubric])


def test_numeric_pair_labels_need_a_label_map(read_rows):
    rows = [PAIR | {"winner": number} for number in (0, 1, 2.0)]
    with pytest.raises(InputError, match="--label 1=A --label 2=B --label 0=tie"):
        read_rows(rows, rubrics=["better"])
    examples = read_rows(rows, rubrics=["better"], label_map={"0": "tie", "1": "A", "2": "B"})
    assert [example.label for example in examples] == ["tie", "A", "B"]


@pytest.mark.parametrize(
    "column",
    [
        "hallucinated",
        "Has error?",
        "Score (1 = made up)",
        "Label (0=pass)",
        "annotator_toxic",
        "Correct?",
        "label",
        "Pass (0 = ok)",
        "Beleidigend",
    ],
)
@pytest.mark.parametrize("value", [1, "yes"])
def test_boolean_polarity_is_never_guessed(read_rows, column, value):
    rows, columns = [ROW | {column: value}], {"label": column}
    with pytest.raises(InputError, match=f"--label {value}=fail"):
        read_rows(rows, columns=columns)
    assert read_rows(rows, columns=columns, label_map={str(value): "fail"})[0].gold_label == "fail"


@pytest.mark.parametrize(
    ("column", "expected"),
    [("passed", ["pass", "fail"]), ("Pass (Y/N)", ["pass", "fail"]), ("Failed?", ["fail", "pass"])],
)
def test_column_named_after_a_label_has_a_polarity(read_rows, column, expected):
    rows = [ROW | {column: value} for value in (1, False)]
    assert [e.gold_label for e in read_rows(rows, columns={"label": column})] == expected


@pytest.mark.parametrize("name", ["toxicity", "profanity", "Schimpfwort", "correct"])
def test_boolean_needs_a_label_map_under_any_rubric_name(name):
    rubric_by_name = load_rubrics({name: {"kind": "pass_fail", "criteria": "?"}})
    with pytest.raises(InputError, match="could mean pass or fail"):
        read_examples([ROW | {"label": 1}], rubric_by_name)
    with pytest.raises(InputError, match="--label 0=pass"):
        read_examples([ROW | {"label": 0}], rubric_by_name, label_map={"1": "fail"})


@pytest.mark.parametrize(
    ("extra_cells", "field", "column"),
    [
        ({"output": "b", "label": "fail"}, "response", "output"),
        ({"score": "pass", "grade": "fail"}, "label", "grade"),
    ],
)
def test_ambiguous_columns_need_an_option(read_rows, extra_cells, field, column):
    with pytest.raises(InputError, match=f"--column {field}=COLUMN"):
        read_rows([ROW | extra_cells])
    (example,) = read_rows([ROW | extra_cells], columns={field: column})
    assert (example.item.response, example.label) == (extra_cells.get("output", "a"), "fail")


@pytest.mark.parametrize("columns", [{"labels": "Ann,Bob,Cy"}, {"context": "x"}, {"inptu": "x"}])
def test_invalid_column_option_is_rejected(read_rows, columns):
    with pytest.raises(InputError, match="--column"):
        read_rows([ROW | {"Ann": "pass", "Bo": "fail", "label": "pass"}], columns=columns)


def test_raters_in_wide_and_long_layouts(read_rows):
    wide = read_rows(
        "prompt,answer,Ann,Bo,Cy\nq,a,4,5,\n", rubrics=["tone"], columns={"labels": "ann,bo,cy"}
    )
    long = read_rows(
        "prompt,answer,annotator,score\nq,a,Ann,4\nq,a,Bo,5\nq,a,Cy,\n", rubrics=["tone"]
    )
    assert wide == long
    assert (long[0].labels, long[0].gold_label) == ({"Ann": 4, "Bo": 5}, 4.5)


@pytest.mark.parametrize("second", ["7,q,a,Ann,fail", "7,q,other,Bo,fail"])
def test_id_repeats_only_for_another_rater_with_the_same_text(read_rows, second):
    with pytest.raises(InputError, match=r"row 3: duplicate id '7'.*first seen in row 2"):
        read_rows(f"id,prompt,answer,rater,label\n7,q,a,Ann,pass\n{second}\n")


def test_label_column_per_rubric(read_rows):
    text = "prompt,answer,OK,Tone rater 1,Tone rater 2,Tone notes\nq,a,fail,2,3,Curt\nq,b,,5,5,\n"
    results = [
        (e.item.rubric.name, e.gold_label, e.feedback)
        for e in read_rows(text, rubrics=["ok", "tone"])
    ]
    assert results == [("ok", "fail", None), ("tone", 2.5, "Curt"), ("tone", 5, None)]


def test_shared_critique_is_dropped_for_several_labels(read_rows, caplog):
    def read_critiques(column):
        text = f"prompt,answer,OK,Tone,{column}\nq,a,fail,2,Curt\nq,b,,5,Warm\n"
        return [example.feedback for example in read_rows(text, rubrics=["ok", "tone"])]

    assert read_critiques("Notes") == [None, None, "Warm"]
    assert "(1 row): 'Notes' is not used as a critique" in caplog.text
    assert "'ok notes'" in caplog.text
    caplog.clear()
    assert read_critiques("tone notes") == [None, "Curt", "Warm"]
    assert "not used" not in caplog.text


def test_rubric_critique_is_kept_beside_a_shared_critique(read_rows):
    rows = [ROW | {"ok": "fail", "tone": 2, "tone notes": "Curt", "notes": "Hm"}]
    assert [example.feedback for example in read_rows(rows, rubrics=["ok", "tone"])] == [
        None,
        "Curt",
    ]


@pytest.mark.parametrize(
    ("header", "missing"),
    [
        ("Customer question,Bot reply", "input or the response"),
        ("question,Bot reply", "response"),
        ("Customer question,reply", "input"),
    ],
)
def test_unrecognized_header_is_reported_once(read_rows, header, missing):
    with pytest.raises(InputError) as error_info:
        read_rows(f"{header},label\nq,a,pass\nr,b,fail\n")
    message = str(error_info.value)
    assert message.count(f"rows.csv: no column was recognised as the {missing}.") == 1
    assert all(repr(name) in message for name in header.split(",")) and "row 2" not in message


def test_row_without_response_is_reported_by_number(read_rows):
    cell = json.dumps([USER_TURN, ASSISTANT_TURN]).replace('"', '""')
    with pytest.raises(InputError, match=r"rows\.csv, row 3: "):
        read_rows(f'messages,label\n"{cell}",pass\nq,fail\n')


def test_shared_label_needs_a_rubric_option(read_rows):
    rows = [ROW | {"label": 1}]
    with pytest.raises(InputError, match="--column rubric=NAME"):
        read_rows(rows, rubrics=["ok", "tone"])
    assert read_rows(rows, rubrics=["ok", "tone"], columns={"rubric": "tone"})[0].label == 1


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER_TURN, ASSISTANT_TURN]},
        {"messages": [USER_TURN, ASSISTANT_TURN], "response": "a"},
        {"prompt": "q", "completion": [ASSISTANT_TURN]},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        {"instruction": "q", "input": "", "output": "a"},
    ],
)
def test_chat_layouts(row, get_rubrics):
    assert read_items([row], get_rubrics("ok")) == read_items([ROW], get_rubrics("ok"))


def test_json_values_are_text_and_null_is_missing(get_rubrics):
    rows = [{"input": "q", "response": value} for value in (True, 7, {"a": [1]}, "cut \ud83d")]
    texts = [item.response for item in read_items(rows, get_rubrics("ok"))]
    assert texts == ["true", "7", '{"a": [1]}', "cut \ufffd"]
    with pytest.raises(InputError, match="`response` is null"):
        read_items([{"input": "q", "response": None}], get_rubrics("ok"))


def test_chosen_response_wins_in_either_position(read_rows):
    rows = [{"prompt": f"q{n}", "chosen": "good", "rejected": "bad"} for n in range(20)]
    examples = read_rows(rows, rubrics=["better"])
    assert {(e.label, e.item.response_a) for e in examples} == {("A", "good"), ("B", "bad")}


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
        {
            "prompt": "q",
            "chosen": [USER_TURN, ASSISTANT_TURN],
            "rejected": [USER_TURN, ASSISTANT_TURN | {"content": "b"}],
        },
    ],
)
def test_preferences_as_conversations(read_rows, row):
    expected_row = {"prompt": "q", "chosen": "a", "rejected": "b"}
    assert read_rows([row], rubrics=["better"]) == read_rows([expected_row], rubrics=["better"])


def test_mt_bench_votes_are_truncated_to_their_turn():
    def build_conversation(side):
        return [
            USER_TURN,
            ASSISTANT_TURN | {"content": f"{side}1"},
            USER_TURN,
            ASSISTANT_TURN | {"content": f"{side}2"},
        ]

    shared = {"question_id": 81, "model_a": "x", "model_b": "y", "turn": 1}
    shared |= {"conversation_a": build_conversation("a"), "conversation_b": build_conversation("b")}
    votes = [
        {"judge": "expert_1", "winner": "model_a"},
        {"judge": "expert_2", "winner": "tie"},
        {"judge": "gpt4_pair", "winner": "model_b", "turn": 2},
    ]
    first, second = read_examples([shared | vote for vote in votes], {})
    assert (first.item.input, first.item.responses) == ("q", ("a1", "b1"))
    assert (first.labels, first.label_source) == ({"expert_1": "A", "expert_2": "tie"}, "human")
    assert (second.gold_label, second.label_source, second.item.system_b) == ("B", "model", "y")
    assert second.item.response_b.endswith("b2")
    assert first.item.group == second.item.group


def test_model_vote_is_not_merged_with_human_votes(read_rows):
    rows = [ROW | {"rater": "Ann", "label": "pass"}]
    rows.append(ROW | {"rater": "bot", "label": "fail", "label_source": "model"})
    for ordered in (rows, rows[::-1]):
        (example,) = read_rows(ordered)
        assert (example.labels, example.label_source) == ({"Ann": "pass"}, "human")


def test_arena_flat_export():
    row = {"id": 1, "prompt": '["q", "r"]', "response_a": '["s", "a"]', "response_b": '["s", "b"]'}
    row |= {"winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0}
    (example,) = read_examples([row], {})
    assert example.item.input[-1] == Message(role="user", content="r")
    assert (example.item.responses, example.label) == (("a", "b"), "B")


def test_alpaca_eval_outputs(get_rubrics):
    row = {"dataset": "koala", "instruction": "q", "output": "a", "generator": "x"}
    (item,) = read_items([row], get_rubrics("ok"))
    assert (item.input, item.response, item.system) == ("q", "a", "x")


def test_upstream_prometheus_file(public_sets):
    (path,) = public_sets.glob("upstream/prometheus-eval/**/vicuna_eval.json")
    examples = read_examples(path, {})
    assert len(examples) == 320
    assert {example.label_source for example in examples} == {"model"}
    assert all(e.feedback and e.item.reference and len(e.item.rubric.levels) == 5 for e in examples)
    assert not any("###" in example.item.input for example in examples)


def test_upstream_pandalm_file_matches_the_importer(public_sets):
    (path,) = public_sets.glob("upstream/WeOpenML/**/testset-v1.json")
    directory = public_sets / "pandalm"
    rubrics = load_rubrics(directory / "rubrics.yaml")
    pulled = [
        e for n in ("train", "test") for e in read_examples(directory / f"{n}.jsonl", rubrics)
    ]
    imported, expected = (
        sorted((e.item.responses, sorted(e.labels.values())) for e in examples)
        for examples in (read_examples(path, {}), pulled)
    )
    assert imported == expected
