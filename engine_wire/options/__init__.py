"""Engine options and sampling parameters, each declared once with its type, range and help text."""
