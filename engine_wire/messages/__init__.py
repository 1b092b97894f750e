"""The typed messages that the processes exchange, with a file for each link."""
