"""What surrounds the loop in common.py: settings, resuming, logs, several processes, the fast step."""
