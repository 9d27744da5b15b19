"""One module per runtime. Each imports its library only when it opens a model."""

from pathlib import Path

from nin_keras.errors import NINError

METADATA_FILE = "nin_keras.json"


class MissingMetadataError(NINError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} has no class names, so it is corrupt or not from `nin export`. Export it again.")
