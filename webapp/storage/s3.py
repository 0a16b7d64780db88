"""django-storages' S3 back end, fitted to a server that gives every request a thread of its own."""

from functools import cached_property
from typing import Any

from botocore.config import Config
from botocore.exceptions import ClientError
from storages.backends.s3 import S3Storage as Base


class S3Storage(Base):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # boto3 sends CRC checksums by default, which Google Cloud Storage and some versions of Ceph reject.
        checksums = Config(request_checksum_calculation="when_required", response_checksum_validation="when_required")
        self.client_config: Config = self.client_config.merge(checksums)

    @cached_property
    def connection(self) -> Any:
        """One for all threads, as `bucket` already is. Making one for each would slow every reply that signs a URL."""
        return super().connection

    def get_object_parameters(self, name: str) -> dict[str, str]:
        """Left to guess, it marks a .gz file as gzip-encoded, and servers or clients may then unpack it on the way."""
        return {"ContentType": "application/octet-stream"}

    def _open(self, name: str, mode: str = "rb") -> Any:
        """Downloads at once, so that a file deleted after it was opened can still be read, as on a disk."""
        file = super()._open(name, mode)
        try:
            file.seek(0)
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404:
                raise FileNotFoundError(name) from error
            raise
        return file
