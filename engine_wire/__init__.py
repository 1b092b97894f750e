"""Types and utilities shared by the client, the engine and the ranks. Imports none of them, and no tensor library."""
