"""The processes that run one model on several devices: tensor parallel, or as a layer split.

Each device has a process, called a rank. Rank 0 is the leader: it runs the program and the engine,
and repeats each call of its back end to the other ranks, the workers. `load/placement.py` decides
what each rank holds, and `graph/sharding.py` makes its graph.
"""
