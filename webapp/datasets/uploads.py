"""Files that wait in storage between their preview and their import."""

from dataclasses import asdict, dataclass
from pathlib import Path

from django.core import signing
from django.core.files.storage import default_storage
from django.urls import reverse

from inference.errors import NotFound
from webapp.storage import files

GONE = "That upload is no longer here. Choose the file again."


@dataclass(frozen=True)
class Upload:
    keys: list[str]
    source: str
    name: str  # proposed for the dataset

    @classmethod
    def from_token(cls, token: str) -> "Upload":
        try:
            return cls(**signing.loads(token, salt=__name__))
        except signing.BadSignature:
            raise NotFound(GONE) from None

    def get_absolute_url(self) -> str:
        """Signed, so that the preview page reads no file but this one."""
        return f"{reverse('datasets:preview')}?upload={signing.dumps(asdict(self), salt=__name__, compress=True)}"

    def get_paths(self, first: int | None = None) -> list[Path]:
        if not default_storage.exists(self.keys[0]):
            raise NotFound(GONE)
        return [files.get_local_path(key) for key in self.keys[:first]]
