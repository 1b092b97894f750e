"""What the client, the engine and the ranks agree on. It imports none of them, and no tensor library."""
