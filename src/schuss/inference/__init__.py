"""The covariance of a fitted model's coefficients, and the tables, tests and intervals that follow from it.

`estimation.fit_with_inference` runs these stages after the solver, each as passes over the blocks:

1. `passes.design` chooses the coordinates, and `identification` removes the collinear features from them.
2. `refinement` takes Newton steps to the optimum, and finds the infinite estimates.
3. `passes` adds up the information, the outer products of the scores, and the deviance.
4. `covariance` combines them into a `result.Inference`, which is saved with the model.

`eligibility` and `reference_levels` run before the fit. `tables` and `intervals` read the result, without Numba.
The subpackage `additive` applies stages 3 and 4 to an additive model.
"""
