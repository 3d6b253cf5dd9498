"""Where a base's files are: a bundled folder, a local folder, or a repository on the Hugging Face Hub."""

import re
import warnings
from pathlib import Path

from recall.errors import InputError

BUNDLED = "bundled"
_BUNDLED_FOLDERS = {BUNDLED: "base", "bundled_delta": "base_delta"}  # within the package
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def is_bundled(name: str) -> bool:
    return name in _BUNDLED_FOLDERS


class Source:
    """Hub files are fetched one by one as they are asked for, all from the commit of the first."""

    def __init__(self, name: str | Path, revision: str | None = None) -> None:
        bundled = _BUNDLED_FOLDERS.get(name) if isinstance(name, str) else None
        path = Path(__file__).parents[1] / bundled if bundled else Path(name).expanduser()
        self.name, self.revision = str(name), revision
        self._pinned = self._unreachable = False
        self.folder = path if self.name and path.is_dir() else None
        if self.folder is None and (not _HUB_ID.fullmatch(self.name) or path.parent.is_dir()):
            raise InputError(f"{self.name!r} is neither a folder nor a hub id such as state-spaces/mamba2-130m")
        if self.folder is not None:
            self.name, self.revision = self.name if bundled else str(path.resolve()), None

    def find(self, file: str) -> Path | None:
        """Returns a file's place on disk, or None if the folder or repository has no such file."""
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        # Slow to import, and most runs never need it.
        from huggingface_hub import constants, errors, hf_hub_download, snapshot_download, try_to_load_from_cache

        if self._pinned:  # a commit never changes, so what the cache knows of it holds
            known = try_to_load_from_cache(self.name, file, revision=self.revision)
            if known is not None:
                return Path(known) if isinstance(known, str) else None
        try:
            if constants.HF_HUB_OFFLINE:  # a download could not tell an absent file from an unreachable one
                path = Path(snapshot_download(self.name, revision=self.revision, allow_patterns=[file])) / file
            else:
                path = Path(hf_hub_download(self.name, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError, errors.EntryNotFoundError) as error:
            if isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 404:
                return None  # a mirror says so without the hub's own header
            reason = str(error).strip().splitlines()[0]
            raise InputError(
                f"{self.name} is not a local folder, and {file} could not be fetched from the hub: {reason}"
            ) from error
        self.revision, self._pinned = path.parents[file.count("/")].name, True  # .../snapshots/<commit>/<file>
        return path if path.is_file() else None

    def cached(self, file: str) -> Path | None:
        """Returns a repository's file if it has been fetched before, without asking the hub."""
        from huggingface_hub import try_to_load_from_cache

        known = try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(known) if isinstance(known, str) else None

    def optional(self, file: str) -> Path | None:
        """Is `find` for a file that a model can do without: if the hub cannot be reached, it warns and goes on."""
        if self._unreachable:
            return self.cached(file)
        try:
            return self.find(file)
        except InputError as error:
            self._unreachable = True
            warnings.warn(
                f"{error} Only cached files are used, so a BOS, an EOS or a chat template may be missing", stacklevel=2
            )
            return None

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise InputError(f"{self.name} has no {file}")
        return path
