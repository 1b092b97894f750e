"""Tool calling: the formats, and how calls are prompted, constrained and parsed."""
