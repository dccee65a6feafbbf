"""The additive model: its bases and priors, the search for its strengths and pairs, and what a fit records of them.

Once the terms and strengths are chosen, the model is a ridge problem in the columns of a `TermBasis`, which the linear
model's solver minimizes and certifies.
"""
