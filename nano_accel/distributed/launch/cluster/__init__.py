"""Runs a call on many machines: in the ranks of an outside launcher, or in Ray actors.

variables.py reads a launcher's environment, and external.py runs the call in each of its ranks.
ray_pool.py and ray_actor.py are the two sides of a Ray call. connect.py makes the group for both.
"""
