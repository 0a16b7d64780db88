"""The Hugging Face Hub: pinning a repository's revision, downloading it, and uploading one."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects

from inference.errors import NotFound, Refused, Unavailable
from inference.protocol import ModelSource

# Weights, configuration and tokenizers at the top of the repository: no pickles and no code.
FILES = {
    "allow_patterns": ["*.json", "*.jinja", "*.safetensors", "*.model", "merges.txt", "vocab.txt"],
    # Of subdirectories, only the one that says how a sentence encoder pools its vectors.
    "ignore_patterns": ["[!1]*/*", "1[!_]*/*", "1_[!P]*/*", "consolidated*"],
}


@contextmanager
def translate_errors(name: str, repository_kind: str = "model") -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise Refused(f"{name} is gated. Accept its terms on huggingface.co and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise NotFound(
            f"{name} is neither a file, a directory nor a {repository_kind} on the Hugging Face Hub."
        ) from None
    except errors.HfHubHTTPError as error:
        raise Unavailable(f"The Hugging Face Hub answered {error.response.status_code} for {name}.") from None
    except Exception as error:  # The hub client lets its transport's errors through.
        reason = error.strerror if isinstance(error, OSError) and error.strerror else "huggingface.co cannot be reached"
        raise Unavailable(f"Could not download {name}: {reason}.") from error


def pin_revision(name: str) -> tuple[ModelSource, int]:
    """The repository's current revision, and the bytes that `download` will fetch for it."""
    try:
        with translate_errors(name):
            info = huggingface_hub.model_info(name, files_metadata=True, timeout=20)
    except Unavailable:
        with suppress(errors.LocalEntryNotFoundError):
            directory = huggingface_hub.snapshot_download(name, local_files_only=True, **FILES)
            return ModelSource(location=name, revision=Path(directory).name), 0
        raise
    selected_files = filter_repo_objects(info.siblings, key=lambda file: file.rfilename, **FILES)
    return ModelSource(location=name, revision=info.sha), sum(file.size or 0 for file in selected_files)


def count_downloaded_bytes(name: str) -> int:
    blobs = Path(huggingface_hub.constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"), "blobs")
    return sum(blob.stat().st_size for blob in blobs.glob("*"))


def download(source: ModelSource) -> Path:
    """Download `source` and return its directory. A pinned revision that is cached needs no network."""
    options = {"revision": source.revision or None, **FILES}
    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        directory = Path(huggingface_hub.snapshot_download(source.location, local_files_only=True, **options))
        if _is_complete(directory):
            return directory
    with translate_errors(source.location):
        return Path(huggingface_hub.snapshot_download(source.location, **options))


def upload(directory: Path, repository: str, public: bool, message: str) -> str:
    """Make the directory's files those of the repository, which is created if need be. Gives its address."""
    api = huggingface_hub.HfApi()
    try:
        created = api.create_repo(repository, private=not public, exist_ok=True)
        if not public and not api.model_info(created.repo_id).private:
            raise Refused(f"{repository} exists and is public. Choose another name, or say that the push is public.")
        # Weights of an earlier push in another form would be loaded in place of these.
        replaced = ["*.safetensors", "*.safetensors.index.json", "adapter_config.json", "config.json"]
        stale = replaced if any(directory.glob("*.safetensors")) else None
        api.upload_folder(repo_id=created.repo_id, folder_path=directory, commit_message=message, delete_patterns=stale)
    except Refused:
        raise
    except errors.HfHubHTTPError as error:
        if (status := error.response.status_code) in (401, 403):
            raise Refused(f"The Hub refuses to write {repository}. Set HF_TOKEN to a token that may.") from None
        raise Unavailable(f"The Hugging Face Hub answered {status} for {repository}.") from None
    except Exception as error:  # The hub client lets its transport's errors through.
        raise Unavailable(f"Could not push to {repository} ({type(error).__name__}).") from error
    return str(created)


def _is_complete(directory: Path) -> bool:
    return (directory / "config.json").exists() and any(directory.glob("*.safetensors"))
