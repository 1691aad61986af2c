"""What goes beyond the paper. Each module stands alone."""
