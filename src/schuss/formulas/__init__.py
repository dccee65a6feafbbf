"""Losses, penalties, optimizers and schedules, as plain scalar Python that each backend compiles."""
