"""The damped proximal Newton method, which is the default solver.

- `solver` groups iterations into epochs; `iteration` is one iteration; `certificate` is the stopping test.
- `hessian` declares what those need of a Hessian. It has three implementations:

  ================  ====================  ==================  ===========================================
  Solver            Strategy              Quadratic model     Hessian
  ================  ====================  ==================  ===========================================
  exact Newton      incremental_hessian   incremental_model   all rows, revised row by row
  subsampled        subsampled_hessian    cholesky_model      a sample of rows, formed and factored
  subsampled        subsampled_hessian    matrix_free_model   a sample of rows, by conjugate gradients
  ================  ====================  ==================  ===========================================
"""
