"""The runs of a comparison: a `base.Study` for a linear model, for a network, and for a user's function."""
