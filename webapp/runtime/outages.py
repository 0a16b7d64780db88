"""Transient faults of the disk, database or S3: a request says so, and a job tries again."""

import errno
import sys

from django.db import InterfaceError, OperationalError


def describe_outage(error: BaseException) -> str | None:
    """Return a message for users if `error` is a transient fault, and otherwise None."""
    if (isinstance(error, OSError) and error.errno == errno.ENOSPC) or "disk is full" in str(error):
        return "The server's disk is full, so this was not saved. Try again when there is room."
    if isinstance(error, OperationalError | InterfaceError):
        return "The database is not answering. Try again in a moment."
    if s3 := sys.modules.get("botocore.exceptions"):  # It is loaded only where S3 is in use.
        status = error.response["ResponseMetadata"]["HTTPStatusCode"] if isinstance(error, s3.ClientError) else 0
        if status >= 500 or isinstance(error, s3.ConnectionError | s3.HTTPClientError):
            return "The file storage is not answering. Try again in a moment."
    return None
