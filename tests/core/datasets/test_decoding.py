"""Encodings, lone surrogates, nesting depth and header detection."""

import json

import pytest

from judge_core.datasets import iter_items
from judge_core.errors import InputError

TEMPLATES = {
    "rows.csv": "input,response,label\r\nq,%s,pass\r\n",
    "rows.jsonl": '{"input": "q", "response": "%s", "label": "pass"}\n',
}


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("text", ["Use ~{name~} here", "token abc+ZeVnLIqe-x", "Привет ½"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_needs_no_option(read_rows, name, text, codec):
    assert read_rows(TEMPLATES[name] % text, name, codec)[0].item.response == text


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    ("text", "codec"), [("Use ½ cup.", "cp1252"), ("Привет", "cp1251"), ("a", "utf-16-le")]
)
def test_other_encodings_need_the_option(read_rows, name, text, codec):
    with pytest.raises(InputError, match="--encoding"):
        read_rows(TEMPLATES[name] % text, name, codec)
    assert read_rows(TEMPLATES[name] % text, name, codec, encoding=codec)[0].item.response == text


@pytest.mark.parametrize("encoding", ["ansi-ish", "hex"])
def test_invalid_encoding_is_rejected(read_rows, encoding):
    with pytest.raises(InputError, match="--encoding must be a text codec"):
        read_rows(TEMPLATES["rows.csv"], encoding=encoding)


def test_lone_surrogates_are_replaced_in_every_column(tmp_path, get_rubrics):
    row = {"input": "q", "response": "cut \ud83d", "meta\ud83d": {"notes": ["\udc00"]}}
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    expected = {"input": "q", "response": "cut \ufffd", "meta\ufffd": {"notes": ["\ufffd"]}}
    for source in (path, [row]):
        ((item, raw_row),) = iter_items(source, get_rubrics("ok"))
        assert (item.response, raw_row) == ("cut \ufffd", expected)


@pytest.mark.parametrize("depth", [300, 100_000])
def test_deep_nesting_is_rejected(read_rows, depth):
    text = '{"input": "q", "response": "a", "meta": ' + "[" * depth + "]" * depth + "}"
    with pytest.raises(InputError, match=r"row 1: .*deep"):
        read_rows(text, "rows.jsonl")


def test_data_row_of_aliases_is_not_the_header(read_rows):
    body = (
        ",intent,format,ok\nq0,a,complaint,list,fail\nq1,a,question,summary,pass\nq2,a,x,y,pass\n"
    )
    assert [e.item.input for e in read_rows(f"prompt,response{body}")] == ["q0", "q1", "q2"]
    with pytest.raises(InputError, match="The columns are 'Frage', 'Antwort'"):
        read_rows(f"Frage,Antwort{body}")


def test_json_keyed_by_id(read_rows):
    rows = {
        "k1": {"input": "q1", "response": "a", "label": "pass"},
        "k2": {"input": "q2", "response": "b", "label": "fail"},
    }
    examples = read_rows(json.dumps(rows), "rows.json")
    assert [(e.item.id, e.label) for e in examples] == [("k1", "pass"), ("k2", "fail")]
