"""Publishing a judge into its output directory."""

from judge_train.artifacts import publish_judge


def test_replaced_files_keep_their_mode_and_new_files_get_the_default(tmp_path):
    modes = {
        "old/judge.json": 0o640,
        "old/report.html": 0o600,
        "new/judge.json": 0o644,
        "new/report.html": 0o644,
        "new/adapter_model.safetensors": 0o600,
    }
    for name, mode in modes.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
        (tmp_path / name).chmod(mode)
    publish_judge(tmp_path / "new", tmp_path / "old")
    assert (tmp_path / "old" / "report.html").read_text() == "new/report.html"
    assert {path.name: path.stat().st_mode & 0o777 for path in (tmp_path / "old").iterdir()} == {
        "judge.json": 0o640,
        "report.html": 0o600,
        "adapter_model.safetensors": 0o644,
    }
