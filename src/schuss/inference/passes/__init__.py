"""The sums over the rows that inference needs, as queries that any executor can run."""
