"""Puts a finished folder on the Hub, and never over another model."""

import shlex
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError
from transformers import CONFIG_NAME


def reserve(repository: str, private: bool) -> str:
    """Creates the repository, so that a bad name or token shows before the long work. Returns its full name."""
    api = HfApi()
    name = api.create_repo(repository, private=private or None, exist_ok=True).repo_id
    try:
        api.auth_check(name, write=True)  # creating one that exists succeeds with any token
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise PermissionError(
                f"Your token cannot write to {name}. Run `hf auth login` with one that can."
            ) from error
    info = api.model_info(name)
    files = (sibling.rfilename for sibling in info.siblings or ())
    if any(file == CONFIG_NAME or file.endswith((".safetensors", ".bin")) for file in files):
        raise FileExistsError(f"The repository {name} already holds a model. Name a new one, or empty it first.")
    if private and not info.private:
        raise FileExistsError(f"The repository {name} exists and is public. Make it private, or name a new one.")
    return name


def push(folder: Path, repository: str) -> str:
    """Returns the address of the commit."""
    try:
        commit = HfApi().upload_folder(repo_id=repository, folder_path=folder, commit_message="Add the W8A8 model")
    except Exception as error:  # of the HTTP client or of the storage's, which have no common class
        again = shlex.join(["hf", "upload", repository, str(folder)])
        raise OSError(f"{folder} is complete, but its upload failed: {error}. To try again, run: {again}") from error
    return commit.commit_url
