"""Repositories on Hugging Face: how they are written, and their files."""

import logging
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self
from urllib.parse import unquote

from ..errors import ModelError

log = logging.getLogger(__name__)

_REPOSITORY = r"hf:(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_MODEL = r"(?P<file>.+\.(?:onnx|engine|plan|mxr))"
_FORMS = (
    rf"{_REPOSITORY}@(?P<revision>refs/(?:pr|convert)/[^/@]+|[^/@]+)/{_MODEL}",
    rf"{_REPOSITORY}/{_MODEL}(?:@(?P<revision>[^@]+))?",
    rf"{_REPOSITORY}(?:@(?P<revision>[^@]+))?/?",
    rf"{_REPOSITORY}/(?P<file>.+)",
)


class HubName(NamedTuple):
    """The parts of `hf:org/repo@revision/file.onnx`, whose revision may also come last."""

    repository: str
    revision: str | None
    file: str | None

    @property
    def stem(self) -> str:
        """Of the model's file: the one that is named, or else the repository's export."""
        return PurePosixPath(self.file).stem if self.file else self.repository.partition("/")[2]

    @classmethod
    def parse(cls, text: str) -> Self:
        for form in _FORMS:
            if match := re.fullmatch(form, text, re.ASCII):
                revision, file = map(match.groupdict().get, ("revision", "file"))
                if not any(".." in (part or "").split("/") for part in (revision, file)):
                    return cls(match["repository"], revision and unquote(revision), file)
        raise ModelError(
            "a model on the hub is written hf:org/repo or hf:org/repo/file.onnx, and a revision "
            "follows an @, as in hf:org/repo@v1"
        )


class Repository:
    """Downloads files into the hub's cache, all from the commit that the first one came from.

    Attributes:
        revision: That commit, once there has been a download.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        self._is_unreachable = False

    @property
    def source(self) -> str:
        return f"{self.name}@{self.revision}"

    def download_if_present(self, file: str) -> Path | None:
        """Call it after a `download`. Without a network, what is not in the cache is absent."""
        from huggingface_hub import errors, try_to_load_from_cache

        # The cache knows which files a commit lacks, but a download would ask the hub again.
        if cached := try_to_load_from_cache(self.name, file, revision=self.revision):
            return Path(cached) if isinstance(cached, str) else None
        try:
            return self.download(file)
        except ModelError as error:
            if not isinstance(cause := error.__cause__, errors.EntryNotFoundError):
                raise
            # A mirror answers 404 with no reason, which the client takes for an outage.
            is_unknown = isinstance(cause, errors.LocalEntryNotFoundError) and _status(cause) != 404
            if is_unknown and not self._is_unreachable:
                log.warning("Going on without %s, if the model has one: %s", file, error)
                # The client tries for over 20 seconds, and would do so for each file.
                self._is_unreachable = (_status(cause) or 500) >= 500
            return None

    def download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            path = Path(
                hf_hub_download(
                    self.name, file, revision=self.revision, local_files_only=self._is_unreachable
                )
            )
        except Exception as error:  # From the hub's client, its HTTP library and the disk.
            raise ModelError(
                f"cannot fetch {file} from {self.name} on Hugging Face: {self._explained(error)}"
            ) from error
        snapshot = path.parents[len(PurePosixPath(file).parts) - 1]
        if snapshot.parent.name == "snapshots":
            self.revision = snapshot.name
        return path

    def _explained(self, error: BaseException) -> str:
        from huggingface_hub import errors

        page = f"https://huggingface.co/{self.name}"
        log_in = "log in with `hf auth login`, or set HF_TOKEN to a token that can read it"
        if isinstance(error, errors.GatedRepoError):
            return f"the repository is gated. Accept its terms at {page}, and then {log_in}."
        if isinstance(error, errors.RepositoryNotFoundError):
            return f"there is no such repository. Check its name at {page}; if private, {log_in}."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"it has no branch, tag or commit {self.revision!r}. See {page}/commits."
        if isinstance(error, errors.LocalEntryNotFoundError):
            if _status(error) in (401, 403):
                return f"access is refused. If it is gated, accept its terms at {page}; {log_in}."
            if _status(error) == 404:
                # A mirror may not say which of the three is missing.
                return f"there is no such repository, revision or file. See {page}."
            return (
                "it is not in the cache, and the hub cannot be reached. Check the network, and "
                "that HF_HUB_OFFLINE is not set."
            )
        if isinstance(error, errors.EntryNotFoundError):
            return f"it has no such file. See {page}/tree/{self.revision or 'main'}."
        return str(error).strip().partition("\n")[0]


def _status(error: BaseException) -> int | None:
    """The hub's HTTP status, if it is an answer that made the client turn to its cache."""
    return getattr(getattr(error.__cause__, "response", None), "status_code", None)
