"""Readers of the formats other than delimited text."""
