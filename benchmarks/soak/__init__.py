"""The soak test: all features at once, under faults at random moments."""
