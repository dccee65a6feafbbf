"""The only package that imports Matplotlib: figures drawn from plain arrays, without pyplot or a display."""
