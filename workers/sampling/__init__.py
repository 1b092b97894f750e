"""The sampler: penalties, filters, grammars and the seeded draw."""
