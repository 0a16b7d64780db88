"""The rows of a Parquet file, in batches of bounded size however well the file compresses."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inference.errors import Refused
from webapp.datasets.formats import base
from webapp.datasets.formats.base import Fields, Progress

BATCH_ROWS, BATCH_BYTES = 128, 8 * base.MIB
VALUE_BYTES = 16  # what a list's item costs once it is a Python object, at the least
MEASURED_BYTES = 64 * base.MIB  # A larger column chunk is mostly plain values, which its stated size counts in full.


def read_rows(path: Path, name: str, progress: Progress) -> Iterator[tuple[int, Fields]]:
    import pyarrow  # Slow to import, and few files need it.
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=base.MIB, pre_buffer=False) as file:
            metadata = file.metadata
            groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
            base.check_expansion(path, name, sum(group.total_byte_size for group in groups), base.MAX_BYTES)
            base.check_count(name, metadata.num_rows)
            number = size = 0
            for index in range(len(groups)):
                max_row_bytes = _estimate_max_row_bytes(path, name, metadata, index)
                batch_size = max(min(BATCH_BYTES // max(max_row_bytes, 1), BATCH_ROWS), 1)
                for batch in file.iter_batches(batch_size, row_groups=[index], use_threads=False):
                    size += batch.nbytes  # The stated size counts a repeated value once.
                    base.check_size(name, size, base.MAX_BYTES, "unpacks to")
                    if batch.nbytes > base.MAX_ROW_CHARACTERS * len(batch):
                        raise base.make_row_length_error(name, number + 1)
                    yield from enumerate(map(_remove_padding, batch.to_pylist()), number + 1)
                    number += len(batch)
                    progress(number / max(metadata.num_rows, 1))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError):
        raise Refused(f"{name} is a damaged or incomplete Parquet file.") from None


def _remove_padding(row: Fields) -> Fields:
    """A struct has every key that any row uses, as null where this row does not. Columns keep their nulls."""
    return {name: _remove_null_keys(cell) for name, cell in row.items()}


def _remove_null_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_null_keys(item) for key, item in value.items() if item is not None}
    return [_remove_null_keys(item) for item in value] if isinstance(value, list) else value


def _estimate_max_row_bytes(path: Path, name: str, metadata: Any, index: int) -> int:
    """An estimate of the bytes in the widest row of a row group, made without expanding any repeated value.

    One row may hold all the items of a column of lists, so such columns must fit in memory whole.
    """
    group = metadata.row_group(index)
    columns = [
        (metadata.schema.column(column_index), group.column(column_index)) for column_index in range(group.num_columns)
    ]
    in_lists = sum(chunk.num_values * VALUE_BYTES for column, chunk in columns if column.max_repetition_level)
    base.check_expansion(path, name, in_lists, base.MAX_BYTES)
    max_row_bytes = 0
    for column_index, (column, chunk) in enumerate(columns):
        if chunk.physical_type != "BYTE_ARRAY":
            max_length, total = max(column.length, VALUE_BYTES), column.length * chunk.num_values
        elif chunk.has_dictionary_page and chunk.total_uncompressed_size <= MEASURED_BYTES:
            max_length, total = _measure_dictionary(path, metadata, index, column_index)
        else:
            total = chunk.total_uncompressed_size
            # With delta encoding, every value may repeat the one before it at no cost.
            max_length = total if "DELTA_BYTE_ARRAY" in chunk.encodings else total // max(chunk.num_values, 1)
        base.check_size(name, total, base.MAX_BYTES, "unpacks to")
        if column.max_repetition_level:
            in_lists += total
            base.check_expansion(path, name, in_lists, base.MAX_BYTES)
        max_row_bytes += max_length * chunk.num_values // max(group.num_rows, 1)
    return max_row_bytes


def _measure_dictionary(path: Path, metadata: Any, index: int, column_index: int) -> tuple[int, int]:
    """The length of a column chunk's longest value, and the sum over all its values."""
    import pyarrow.compute
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, metadata=metadata, read_dictionary=[column_index]) as file:
        [column] = file.reader.read_row_group(index, [column_index], use_threads=False).columns
    max_length = total = 0
    for values in column.chunks:
        while values.type.num_fields:  # down through lists and structs to the one leaf that was read
            values = values.field(0) if pyarrow.types.is_struct(values.type) else values.values
        if pyarrow.types.is_dictionary(values.type):
            lengths = pyarrow.compute.binary_length(values.dictionary).take(values.indices)
            max_length = max(max_length, pyarrow.compute.max(lengths).as_py() or 0)
            total += pyarrow.compute.sum(lengths).as_py() or 0
    return max_length, total
