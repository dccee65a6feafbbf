"""The CPU kernels that run epochs of a first-order optimizer.

`epoch_runner.EpochRunner` is the entry point. It compiles the loop of `epoch_kernel` around one of three step methods:

================  ===========================================================================================
`optimizer_steps` Any optimizer: accumulate the batch's gradient, then update each parameter. `svrg` extends it.
`sgd_steps`       Plain SGD with lazily scaled coefficients, whose update costs only the batch's non-zeros.
`fused_sgd_steps` The same for single dense rows, with one loop for the update and the next row's score.
================  ===========================================================================================
"""
