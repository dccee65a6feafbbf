"""Terms, each of which maps input columns to features of the design matrix.

`base` has the protocol, and `registry` lists its implementations: `numeric`, `one_hot`, `hashed` and `sparse`.
`assembly` joins the entries of all terms into one matrix.
"""
