"""The solvers, and the rules that select one."""
