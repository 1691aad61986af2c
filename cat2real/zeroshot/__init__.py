"""The second paper: zero- and few-shot recognition with no training."""
