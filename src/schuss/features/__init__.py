"""From a user's arrays, frames and files to blocks of the design matrix.

`datasets` has the entry points. An array needs no encoding: `matrices` converts it and `array_encoder` describes it.
A row of a table goes through these stages, which `encoder_fitting.fit_table_encoder` runs in order:

1. `schuss.io` opens the file as a `Table`, which yields batches of Arrow arrays.
2. `inference.column_selection` resolves the options to the target, the weight and the candidate columns.
3. `batch_reader` parses each batch, once, into a `table_batch.TableBatch` of floats and dictionary-encoded strings.
4. First pass: `response_columns` drops the rows without a target or weight, `inference.profiling` counts the evidence
   of each column's type, and `batch_cache` keeps the batch for the later passes.
5. `inference.column_types` and `inference.target_type` turn each profile into a `column_schema.ColumnSchema`, for which
   `terms.registry` creates empty terms.
6. Second pass: each term computes its statistics (a mean, levels or hash buckets), and gets its feature indices.
7. Third pass: `table_encoder` has each term encode the batch, and `terms.assembly` joins their entries into a `Block`.
8. `schuss.data.block_store` keeps the blocks in memory or on disk.

Rows to predict go through `new_rows`, which matches their columns to a fitted encoder's, and then stages 3 and 7. An
update also runs stage 6. `numeric_frames` replaces the three passes with array operations for a pandas frame of
finite numbers. `format_1` migrates the saved encoders of that file format.
"""
