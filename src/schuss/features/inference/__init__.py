"""Type inference: from a table's column names, cells and options to a `ColumnSchema` for each column.

`column_selection` applies the options, and `decimal_marks` chooses the decimal mark as the table is parsed. `profiling`
counts the evidence in the cells, and `names` finds that in the names. `column_types` applies the rules of
`identifiers`, `dates`, `quantities` and `levels` in order, `target_type` those of the target, and `notes` reports the
result.
"""
