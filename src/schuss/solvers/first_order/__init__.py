"""First-order methods: SGD and its variants (momentum, AdaGrad, RMSProp, Adam, SVRG), and online SGD.

`construction` builds the solvers. The update formulas are in `schuss.formulas.optimizers`, and each backend compiles
them into its own epoch kernels.
"""
