"""The command line. This file imports nothing, so that __main__ can first fix sys.path."""
