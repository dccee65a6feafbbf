"""CSV and other delimited text: `dialect` and `layout` infer the structure, and `reader` reads the rows."""
