"""All features at once, under faults at random moments."""
