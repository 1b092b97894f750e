"""The engine's side of `lockstep doctor` and `lockstep replay`."""
