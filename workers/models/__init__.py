"""Model definitions: the decoder that all families share, and the vision encoders."""
