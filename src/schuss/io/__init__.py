"""Read files and data frames as batches of Arrow columns. Nothing here depends on a model or an encoder.

`sources.open_tables` detects the format and returns a `table.Table` for each input. `delimited` and `formats` hold the
readers, and `parsing` converts their text to numbers, dates and levels.
"""
