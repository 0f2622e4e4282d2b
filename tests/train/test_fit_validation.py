"""Invalid input is rejected before a model loads, and failures preserve existing output."""

import errno
import shutil
from unittest.mock import Mock

import pytest
from safetensors import SafetensorError

from judge_core.errors import EngineError
from judge_core.modeling.weights import Weights
from judge_train import fit
from judge_train.bundled import get_bundled_directory
from judge_train.config import load_config
from judge_train.gradient.trainer import Trainer
from tests.fakes import RUBRICS, make_item
from tests.golden_sets import FAST_FIT_CONFIG, make_golden_rows, write_fit_inputs, write_rows

ROWS = make_golden_rows(12)


def replace_row(index, **fields):
    row = {name: value for name, value in (ROWS[index] | fields).items() if value is not None}
    return [*ROWS[:index], row, *ROWS[index + 1 :]]


@pytest.fixture
def run_rejected_fit(cli, tmp_path, tiny_base, monkeypatch):
    load = Weights.load_pretrained

    def load_without_model(self, auto_class, **options):
        assert auto_class != "AutoModelForCausalLM"
        return load(self, auto_class, **options)

    monkeypatch.setattr(Weights, "load_pretrained", load_without_model)

    def run_fit(rows, *arguments, base=tiny_base, **config):
        result = cli(
            *write_fit_inputs(tmp_path, base, rows, **config), "--out", tmp_path / "o", *arguments
        )
        assert result.code == 2, result.err
        return result.err

    return run_fit


@pytest.mark.parametrize(
    ("rows", "expected_fragments"),
    [
        (replace_row(2, response=None), ["golden.jsonl", " 3", "response"]),
        (replace_row(2, label="perhaps"), ["golden.jsonl", " 3", "perhaps", "pass"]),
        (replace_row(2, id="0-0"), ["golden.jsonl", " 3", "0-0"]),
        ([row | {"label": "pass"} for row in ROWS], ["golden.jsonl", "correct"]),
        (make_golden_rows(4), ["golden.jsonl", "too few groups"]),
        (replace_row(2, response="x " * 3000), ["golden.jsonl", " 3", "too long", "--shorten"]),
    ],
)
def test_invalid_rows_are_rejected(run_rejected_fit, rows, expected_fragments):
    message = run_rejected_fit(rows)
    assert [part for part in expected_fragments if part not in message] == []


def test_test_file_overlapping_training_is_rejected(run_rejected_fit, tmp_path):
    test = write_rows(tmp_path / "test.jsonl", make_golden_rows(6, first_group=10))
    assert "test.jsonl" in run_rejected_fit(ROWS, "--test", test)


def test_unknown_model_is_rejected(run_rejected_fit, tmp_path):
    assert "is not a local directory" in run_rejected_fit(ROWS, base=tmp_path / "missing")


def test_all_config_errors_are_reported_together(run_rejected_fit):
    message = run_rejected_fit(ROWS, epoch=2, rank=0)
    assert "epoch: unknown key" in message
    assert "rank: " in message


def test_existing_judge_is_not_overwritten(run_rejected_fit, tmp_path, tiny_judge):
    original_bytes = (shutil.copytree(tiny_judge, tmp_path / "o") / "judge.json").read_bytes()
    assert "--overwrite" in run_rejected_fit(ROWS)
    assert (tmp_path / "o" / "judge.json").read_bytes() == original_bytes


def test_running_out_of_memory_while_overwriting_keeps_the_old_judge(
    tmp_path, tiny_base, tiny_judge, monkeypatch
):
    def raise_out_of_memory(*_):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr(Trainer, "train_step", raise_out_of_memory)
    out = shutil.copytree(tiny_judge, tmp_path / "o")
    with pytest.raises(EngineError, match="activation_checkpointing"):
        fit(ROWS, RUBRICS, out, base=tiny_base, config=FAST_FIT_CONFIG, overwrite=True)
    for path in tiny_judge.glob("*.*"):
        assert (out / path.name).read_bytes() == path.read_bytes()


def test_the_presets_load():
    names = sorted(path.stem for path in get_bundled_directory("configs").iterdir())
    assert names == ["cpu-best", "cpu-fast", "cpu-smoke", "gpu-24gb", "gpu-80gb"]
    assert all(load_config(name).base for name in names)


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("pathlib.Path.write_bytes", OSError(errno.ENOSPC, "No space left on device")),
        ("peft.PeftModel.save_pretrained", OSError(errno.ENOSPC, "No space left on device")),
        ("peft.PeftModel.save_pretrained", SafetensorError("I/O error: No space left on device")),
    ],
)
def test_full_disk_is_reported(cli, tmp_path, tiny_base, monkeypatch, target, error):
    arguments = [*write_fit_inputs(tmp_path, tiny_base, ROWS), "--out", tmp_path / "o"]
    monkeypatch.setattr(target, Mock(side_effect=error))
    result = cli(*arguments)
    assert result.code == 2
    assert "No space left on device" in result.err
    assert not (tmp_path / "o" / "judge.json").exists()


@pytest.mark.parametrize("option", ["--test", "--against"])
def test_overwrite_never_replaces_an_input(run_rejected_fit, tmp_path, option):
    (tmp_path / "o" / "verdicts").mkdir(parents=True)
    path = write_rows(tmp_path / "o" / "verdicts" / "tuned.jsonl", ROWS)
    value = tmp_path / "o" / ".." / path.relative_to(tmp_path)
    message = run_rejected_fit(
        ROWS, option, value if option == "--test" else f"a={value}", "--overwrite"
    )
    assert "is one of the inputs" in message


def test_encoding_applies_to_the_golden_set(tmp_path, tiny_base):
    lines = [f"{row['input']} é,{row['response']},{row['label']}" for row in ROWS]
    path = tmp_path / "golden.csv"
    path.write_text("\n".join(["input,response,label", *lines]), encoding="cp1252")
    arguments = path, {"correct": RUBRICS["correct"]}, tmp_path / "o"
    seen = fit(*arguments, base=tiny_base, config=FAST_FIT_CONFIG, encoding="cp1252").manifest.seen
    assert any(seen.has_input(make_item(input=f"question {n} é")) for n in range(12))
