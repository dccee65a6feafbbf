"""The loop, the solvers that it drives, and the evidence on which it stops."""
