"""Limits on the size of an input. Each is checked before the input costs time or memory."""

MAX_COLUMNS = 20_000  # of a table, before encoding
MAX_ROW_BYTES = 8_000_000  # of a text file
MAX_CLASSES = 10_000
MAX_INDEX = 2**26  # of a feature in a LIBSVM file
MAX_SHEET_BYTES = 1_000_000_000  # of a workbook, decompressed
MAX_SHEET_CELLS = 50_000_000  # in the bounding rectangle of a sheet
