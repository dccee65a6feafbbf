"""What a linear or additive model has learnt, by source column: contributions, importance and shapes."""
