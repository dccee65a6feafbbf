"""The CPU backend for rows that are bin codes. It never forms their expanded features: see `schuss.data.term_basis`."""
