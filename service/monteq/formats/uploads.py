"""Reading of an uploaded step table, in any supported format."""

import pyarrow as pa

from monteq.core.batch import Batch
from monteq.core.batch_validation import BatchValidator
from monteq.formats.arrow import read_arrow
from monteq.formats.budget import ReadBudget, translate_read_errors
from monteq.formats.delimited import read_csv
from monteq.formats.header import Header
from monteq.formats.json_lines import read_json_lines
from monteq.formats.parquet import read_parquet
from monteq.formats.step_table import StepTable
from monteq.formats.table_to_batch import convert_table_to_batch
from monteq.schemas.batches import UploadFormat

READERS = {"arrow": read_arrow, "parquet": read_parquet, "csv": read_csv, "jsonl": read_json_lines}


def read_upload(
    body: bytes,
    format: UploadFormat,
    validator: BatchValidator,
    *,
    ended: bool,
    max_unpacked_bytes: int,
) -> tuple[Batch, list[str]]:
    """Return the validated batch and the names of the ignored columns."""
    header = Header.from_mdp(validator.mdp)
    budget = ReadBudget(validator, max_unpacked_bytes)
    with translate_read_errors(format):
        chunks = list(READERS[format](pa.py_buffer(body), header, budget))
        table = StepTable.from_chunks(chunks, header)
    return convert_table_to_batch(table, validator, ended=ended), header.ignored_columns
