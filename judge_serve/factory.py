"""Creates a judge from its spec: a path, a hub id, `provider:model` or a URL."""

from pathlib import Path

from judge_core.errors import InputError
from judge_core.filesystem import read_yaml
from judge_core.judge_spec import split_label_map
from judge_core.schema.rubric import Rubrics
from judge_serve.engines.cache import CachedEngine
from judge_serve.judges import api, local
from judge_serve.judges.base import Judge
from judge_serve.judges.cascade import load_cascade
from judge_serve.judges.column import COLUMN_SPEC_PREFIX, ColumnJudge
from judge_serve.judges.engine import EngineJudge
from judge_serve.judges.ensemble import MemberSpec, RemoteMember, iter_leaf_judges
from judge_serve.judges.panel import load_panel
from judge_serve.judges.recorded import RecordedJudge
from judge_serve.network import API_KEY_ENV_VAR
from judge_serve.options import JudgeOptions

_YAML_JUDGE_KEYS = ("endpoint", "model", "panel", "cascade")


def load_judge(
    spec: str, rubrics: Rubrics, options: JudgeOptions, parent_files: tuple[Path, ...] = ()
) -> Judge:
    """Create the judge that `spec` names, wrapping its engine in a cache if `options.cache` is set.

    Args:
        spec: A path, a hub id, `openai:MODEL`, `anthropic:MODEL`, `column:NAME` or a URL.
        rubrics: Rubrics in addition to those of a fitted judge.
        options: The options, which all members of a panel or cascade share.
        parent_files: The YAML files that include this judge, outermost first. A relative path is
            resolved against the directory of the last.
    """
    if spec.startswith(("http://", "https://")):
        # A YAML file may be untrusted, so its URLs get only the key that it names.
        return _load_remote_judge(spec, rubrics, None if parent_files else API_KEY_ENV_VAR)
    if spec.startswith(COLUMN_SPEC_PREFIX):
        return ColumnJudge(spec, rubrics)
    judge: Judge
    if spec.startswith(("openai:", "anthropic:")):
        judge = api.load_api_judge(spec, rubrics, options)
    else:
        judge = _load_from_path(spec, rubrics, options, parent_files)
    if options.cache and isinstance(judge, EngineJudge):
        judge.engine = CachedEngine(judge.engine)
    return judge


def _load_remote_judge(url: str, rubrics: Rubrics, key_env: str | None) -> Judge:
    from judge_serve.judges.remote import RemoteJudge

    return RemoteJudge(url, rubrics, key_env)


def _load_from_path(
    spec: str, rubrics: Rubrics, options: JudgeOptions, parent_files: tuple[Path, ...]
) -> Judge:
    base_directory = parent_files[-1].parent if parent_files else Path()
    source, label_map = split_label_map(spec)
    if label_map and not (base_directory / spec).exists():
        return RecordedJudge(base_directory / Path(source).expanduser(), rubrics, label_map)
    try:
        path = base_directory / Path(spec).expanduser()
        resolved_path = path.resolve()
    except (RuntimeError, ValueError) as error:
        raise InputError(f"The judge {spec!r} is not a valid path: {error}") from error
    judge: Judge
    if path.suffix.lower() in (".yaml", ".yml"):
        if resolved_path in map(Path.resolve, parent_files):
            raise InputError(f"{path} includes itself. Name another judge in it.")
        judge = _load_from_yaml(path, rubrics, options, parent_files)
        local.share_base_models(iter_leaf_judges([judge]))
    elif path.suffix.lower() == ".jsonl" or path.is_file():
        return RecordedJudge(path, rubrics)
    else:
        judge = local.load_local_judge(str(path) if path.exists() else spec, rubrics, options)
    judge.source_paths += (path.absolute(),)
    return judge


def _load_from_yaml(
    path: Path, rubrics: Rubrics, options: JudgeOptions, parent_files: tuple[Path, ...]
) -> Judge:
    def load_member(member: MemberSpec, member_rubrics: Rubrics) -> Judge:
        if isinstance(member, RemoteMember):
            return _load_remote_judge(member.url, member_rubrics, member.key_env)
        return load_judge(member, member_rubrics, options, (*parent_files, path))

    match list(read_yaml(path).items()):
        case [("endpoint", body)]:
            return api.load_endpoint_config(body, path, rubrics, options)
        case [("model", body)]:
            return local.load_model_config(body, path, rubrics, options)
        case [("panel", body)]:
            return load_panel(body, path, rubrics, load_member)
        case [("cascade", body)]:
            return load_cascade(body, path, rubrics, load_member)
    raise InputError(
        f"{path} does not describe a judge. It needs exactly one top-level key of: "
        f"{', '.join(_YAML_JUDGE_KEYS)}."
    )
