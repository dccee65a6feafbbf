"""The Bayesian covariance of an additive model, and the tests of its terms.

A model with pairs has tens of thousands of parameters, and the prior determines nearly all of them. The covariance is
exact among those that the data determine best, the *core*. The others, the *outer* parameters, count as independent.
"""
