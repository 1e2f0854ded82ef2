"""Tables of examples as people save them: CSV, TSV, JSON Lines, CoNLL and plain lines."""

from fastlm.text.tables.reading import FORMATS, read_table
from fastlm.text.tables.table import Table
from fastlm.text.tables.writing import write_csv

__all__ = ["FORMATS", "Table", "read_table", "write_csv"]
