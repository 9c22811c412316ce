"""How large a Parquet file is once its repeated values are written out, found without writing them out."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow
import pyarrow.compute
import pyarrow.parquet

_VALUE = 8  # bytes for each value, null or not
_BATCH_BYTES = 2**26


def sizes_of(file: BinaryIO) -> Iterator[int]:
    """Parts of the size. Each is found with memory in proportion to those before it."""
    metadata = pyarrow.parquet.read_metadata(file)
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        yield sum(_VALUE * group.column(index).num_values for index in range(group.num_columns))
    for number in range(metadata.num_row_groups):
        chunks = [metadata.row_group(number).column(index) for index in range(metadata.num_columns)]
        yield (pages := sum(each.total_uncompressed_size for each in chunks))
        coded = [each.path_in_schema for each in chunks if not any("DELTA" in name for name in each.encodings)]
        # Values that repeat the start of the one before cannot be read as a dictionary, so few are read at a time.
        has_prefixes = any("DELTA_BYTE_ARRAY" in each.encodings for each in chunks)
        rows = max(1, _BATCH_BYTES // max(1, pages)) if has_prefixes else 2**16
        yield -pages
        reader = pyarrow.parquet.ParquetFile(file, metadata=metadata, read_dictionary=coded)
        for batch in reader.iter_batches(rows, [number], use_threads=False):
            yield sum(map(_bytes_in, batch.columns))


def _bytes_in(array: Any) -> int:
    """Of its texts and blobs."""
    if isinstance(array, pyarrow.ExtensionArray):
        return _bytes_in(array.storage)
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_bytes_in, array.flatten()))
    if pyarrow.types.is_nested(array.type):
        return _bytes_in(array.values)
    if isinstance(array, pyarrow.DictionaryArray) and not pyarrow.types.is_primitive(array.dictionary.type):
        return int(
            pyarrow.compute.sum(pyarrow.compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
        )
    return 0 if pyarrow.types.is_primitive(array.type) else int(array.nbytes)
