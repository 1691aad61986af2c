"""Day-to-day recognition: the index, its nightly sync, calibration, and the Recognizer."""
