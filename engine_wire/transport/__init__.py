"""ZeroMQ channels, and the event loop that reads them."""
