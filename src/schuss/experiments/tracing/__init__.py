"""The models of `schuss.trace`: a `base.TracedModel` for a linear model, for a network, and for a function."""
