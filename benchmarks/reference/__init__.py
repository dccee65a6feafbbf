"""A float64 objective, its minimizer and generated problems, none of which shares code with schuss."""
