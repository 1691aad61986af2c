"""Whole shelf photos: composed shelves, the detector that learns from them, and the products' places."""
