"""Split labeled rows into subsets that `schuss.train` and `Model.evaluate` take as data.

A table is parsed once and stored (`parsed_table`, and `cluster_table` on workers). A splitter (`splitters`, `ordered`)
assigns each row to a numbered segment, and a subset serves the parsed rows of some segments. Whatever is learned from
the rows, such as column types, levels and means, is therefore learned from the subset alone. `split` has the entry
point, and `holdout` applies it to the option ``validation``.
"""
