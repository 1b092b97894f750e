"""Tool calls: how models write them, and how they are asked for, constrained and read back."""
