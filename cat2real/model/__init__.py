"""Backbones, the encoder, checkpoints, embedding with its cache, and the search."""
