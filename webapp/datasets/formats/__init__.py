"""Readers and writers of dataset files. Nothing here needs Django."""

from webapp.datasets.formats.base import ImportOptions, Row, Skipped, UnrecognizedFormatError
from webapp.datasets.formats.reading import FileImport, read

__all__ = ["FileImport", "ImportOptions", "Row", "Skipped", "UnrecognizedFormatError", "read"]
