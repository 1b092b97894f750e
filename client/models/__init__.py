"""Model loading on the client: finding the files, and turning config.json into a ModelSpec."""
