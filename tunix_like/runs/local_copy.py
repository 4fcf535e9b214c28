"""Gives a run a local folder for its logs, since a bucket's files can't be appended to."""

import tempfile
from pathlib import Path

from tunix_like import buckets
from tunix_like.data.readers.storage import FileVersion
from tunix_like.runs.run_folder import RECIPE_FILE
from tunix_like.runs.run_log import LOG_FILES

FETCHED = (*LOG_FILES, "settings.json", RECIPE_FILE)
UPLOADED = (*FETCHED, "report.html", "profile.txt", "trace.json", "tensorboard/*")


class LocalCopy:
    """The logs of a run's folder.

    Attributes:
        path: The folder itself or, if that is in a bucket, a temporary one that mirrors it.
    """

    def __init__(self, folder: buckets.AnyPath) -> None:
        self._folder = folder
        self._scratch = None
        if not buckets.is_remote(folder):
            self.path = Path(folder)
            return
        self._scratch = tempfile.TemporaryDirectory()
        self.path = Path(self._scratch.name, folder.name)
        self.path.mkdir()
        buckets.download(folder, buckets.matching(buckets.files(folder, 1), FETCHED), self.path)
        self._uploaded = self._versions()

    def upload(self) -> None:
        """Sends the files that have changed to the bucket, if there is one."""
        if self._scratch:
            versions = self._versions()
            changed = [name for name in versions if versions[name] != self._uploaded.get(name)]
            buckets.upload(self.path, changed, self._folder)
            self._uploaded = versions

    def close(self) -> None:
        if self._scratch:
            with self._scratch:
                self.upload()

    def _versions(self) -> dict[str, FileVersion]:
        names = buckets.matching(buckets.local_files(self.path), UPLOADED)
        return {name: FileVersion.of(self.path / name) for name in names}
