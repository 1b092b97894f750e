"""Ranks on the nodes of a Ray cluster.

    engine ── placer ── Ray ── actor ── agent ── ranks
       ╰────────── ZeroMQ under CURVE ────┴────────╯

The placer is Ray's driver, in a process of its own because Ray's calls may block for a minute. An actor holds some
seats of one node, and starts an agent there. The agent does for its ranks what the engine does for local ones, and
tells the engine what it sees. Each process dies with the one to its left. Only the placer and the actors import Ray.
"""
