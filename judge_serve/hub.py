"""Uploads and downloads of fitted judges on a Hugging Face hub."""

import logging
from fnmatch import fnmatch
from http import HTTPStatus
from pathlib import Path

from judge_core.errors import EngineError, InputError
from judge_core.hub import cap_hub_timeout
from judge_core.manifest import MANIFEST_FILENAME, JudgeManifest
from judge_core.modeling.weights import ADAPTER_FILES, Weights

logger = logging.getLogger(__name__)

# An allowlist, because a judge's directory also holds reports and verdicts, which quote rows.
MERGED_MODEL_PATTERNS = (
    *("config.json", "generation_config.json", "model*.safetensors", "*.safetensors.index.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.jinja"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)


def push_to_hub(judge: str | Path, repo_id: str, *, private: bool = True) -> str:
    """Upload a fitted or exported judge, which `Judge.load(repo_id)` can then load.

    Only the weights, tokenizer, manifest and model card are uploaded, never a report or verdicts.

    Args:
        judge: A directory that `fit` or `export` wrote.
        repo_id: The repository, as `OWNER/NAME`. It is created if it does not exist.
        private: Whether the repository must be private.

    Returns:
        The URL of the commit.
    """
    directory = Path(judge).expanduser()
    manifest = JudgeManifest.load(directory)
    is_merged = manifest.adapter_hash is None
    if not is_merged and Path(manifest.base).is_absolute():
        raise InputError(
            f"The base model of {judge} is the local directory {manifest.base}, so its adapter "
            "would not load elsewhere. Merge it with `judge export`, and push the result."
        )
    if not private and any(rubric.examples for rubric in manifest.rubrics.values()):
        raise InputError(
            f"The rubrics of {judge} quote rows as `examples`, which are part of its prompt. "
            "Push it to a private repository, or fit it without `examples`."
        )
    required_files = ["config.json"] if is_merged else ADAPTER_FILES
    if missing_files := [name for name in required_files if not (directory / name).is_file()]:
        raise InputError(f"{judge} has no {missing_files[0]}. Restore it or fit again.")

    cap_hub_timeout()
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
    from huggingface_hub.errors import HFValidationError

    client = HfApi()
    weight_patterns = MERGED_MODEL_PATTERNS if is_merged else ADAPTER_FILES
    paths = {
        path.name: path
        for pattern in (MANIFEST_FILENAME, "README.md", *weight_patterns)
        for path in directory.glob(pattern)
    }
    try:
        repo_id = client.create_repo(repo_id, private=private, exist_ok=True).repo_id
        repo = client.model_info(repo_id)
        if private and not repo.private:
            raise InputError(f"{repo_id} is public. Name another repository, or pass --public.")
        remote_files = {file.rfilename for file in repo.siblings or ()}
        remote_weights = {
            name
            for name in remote_files
            if any(fnmatch(name, pattern) for pattern in (*MERGED_MODEL_PATTERNS, *ADAPTER_FILES))
        }
        if remote_weights and MANIFEST_FILENAME not in remote_files:
            raise InputError(f"{repo_id} holds a model that is not a judge. Name another one.")
        # Transformers would load an earlier adapter on top of merged weights.
        deletions = map(CommitOperationDelete, sorted(remote_weights - paths.keys()))
        additions = [CommitOperationAdd(name, path) for name, path in paths.items()]
        commit = client.create_commit(repo_id, [*deletions, *additions], commit_message="Add judge")
    except InputError:
        raise
    except HFValidationError as error:
        raise InputError(f"`repo_id` must be OWNER/NAME, got {repo_id!r}: {error}") from error
    except Exception as error:  # The hub client's errors share no base class.
        raise EngineError(
            f"Cannot push to {repo_id}: {error}\nCheck the network, and log in with a token that "
            "has write access: `hf auth login`."
        ) from error
    return commit.commit_url


def download_judge(repo_id: str, revision: str | None = None) -> Path | None:
    """Download the manifest of `repo_id`, and its adapter unless it is merged.

    Returns:
        The snapshot directory, whose name is the commit. None if there is no manifest, or no such
        repository, which loading the model then reports.
    """
    cap_hub_timeout()
    from huggingface_hub import errors, hf_hub_download

    try:
        directory = Path(hf_hub_download(repo_id, MANIFEST_FILENAME, revision=revision)).parent
    except errors.LocalEntryNotFoundError as error:
        # This also wraps the plain 404 with which a mirror reports a missing file.
        response = getattr(error.__cause__, "response", None)
        if response is None or response.status_code != HTTPStatus.NOT_FOUND:
            Weights.resolve(repo_id, revision)  # Raises unless the model itself is available.
            logger.warning(
                f"Cannot reach the hub to check whether {repo_id} has a {MANIFEST_FILENAME}; "
                "loading it as an untuned model."
            )
        return None
    except (
        errors.EntryNotFoundError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.HFValidationError,
    ):
        return None
    except Exception as error:  # The hub client's errors share no base class.
        raise EngineError(f"Cannot download {MANIFEST_FILENAME} of {repo_id}: {error}") from error
    for filename in ADAPTER_FILES if JudgeManifest.load(directory).adapter_hash else ():
        try:
            hf_hub_download(repo_id, filename, revision=directory.name)
        except Exception as error:
            raise EngineError(f"Cannot download {filename} of {repo_id}: {error}") from error
    return directory
