"""A bay's photos joined, and held against its plan."""
