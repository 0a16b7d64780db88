"""The data files of a dataset on the Hugging Face Hub. No script from the repository runs."""

from pathlib import Path

import datasets
import huggingface_hub

from inference.errors import NotFound, Refused
from inference.hub import translate_errors
from webapp.datasets.formats import base
from webapp.datasets.formats.base import Progress
from webapp.datasets.formats.tables import SUFFIXES, get_suffix

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # The count is a request to a third host.


def download(
    name: str, output_directory: Path, subset: str = "", split: str = "", progress: Progress = base.discard_progress
) -> tuple[list[Path], str]:
    """Put one split's files into `output_directory`.

    Returns them in order, and a line that says exactly what they are.
    """
    api = huggingface_hub.HfApi()
    with translate_errors(name, "dataset"):
        info = api.dataset_info(name, files_metadata=True, timeout=20)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    splits = _resolve_splits(name, info.sha, subset)
    split = split or next((split_name for split_name in splits if "train" in split_name), next(iter(splits)))
    if split not in splits:
        raise NotFound(f"{name} has no split named {split}. It has {', '.join(sorted(splits))}.")
    if unread := [file for file in splits[split] if get_suffix(file) not in SUFFIXES]:
        raise Refused(f"{name} holds {unread[0]}. Only JSON, CSV, TSV, xlsx, Parquet and text files can be read.")
    base.check_size(f"The {split} split of {name}", sum(sizes[file] for file in splits[split]), base.MAX_BYTES)
    paths = []
    for done, file in enumerate(splits[split]):
        progress(done / len(splits[split]))
        with translate_errors(name, "dataset"):
            where = {"repo_type": "dataset", "revision": info.sha, "local_dir": output_directory}
            paths.append(Path(api.hf_hub_download(name, file, **where)))
    facts = [f"subset {subset}"] * bool(subset) + [f"split {split}", f"revision {info.sha}"]
    facts += [f"licence {licence}"] if info.card_data and (licence := info.card_data.get("license")) else []
    return paths, f"{name} on the Hugging Face Hub ({', '.join(facts)})"


def _resolve_splits(name: str, revision: str, subset: str) -> dict[str, list[str]]:
    """The files of each split, as `datasets` resolves them from the card or from the files' names."""
    with translate_errors(name, "dataset"):
        try:
            builder = datasets.load_dataset_builder(f"hf://datasets/{name}", subset or None, revision=revision)
        except (ValueError, FileNotFoundError, RuntimeError) as error:
            problem = " ".join(str(error).partition("Example of usage")[0].split())[:500]
        else:
            files = builder.config.data_files.items()
            return {str(split): [url.partition(f"@{revision}/")[2] for url in urls] for split, urls in files}
    raise Refused(f"The files of {name} cannot be chosen. Its subsets are called configs here. {problem}")
