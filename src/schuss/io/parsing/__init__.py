"""Parse the text of cells as numbers, dates, durations, levels and tokens. `cells` is the entry point."""
