"""The schema of models and checkpoints. These modules import msgspec, so only saving and loading import them."""
