"""What surrounds the loop in common.py: its settings, data, files and speed-ups; and what `best` trains with."""
