"""Flags, printing and exit codes. Nothing outside this folder prints or parses arguments."""
