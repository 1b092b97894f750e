"""The Ray executor (`ray`): ranks run on the nodes of a Ray cluster.

    engine ── placer ── Ray ── actor ── agent ── ranks
       ╰────────── ZeroMQ under CURVE ────┴────────╯

The placer is Ray's driver, in a process of its own because Ray's calls may block for a minute. An actor reserves device
slots on one node (a slot is one rank's GPU or cores) and starts an agent there. The agent manages that node's ranks
and reports on them. Each process dies with the one to its left. Only the placer and the actors import Ray.
"""
