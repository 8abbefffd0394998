"""Measuring this tree beside an earlier commit, each in a process of its own on the simulator."""
