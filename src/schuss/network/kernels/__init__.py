"""The compiled passes of a network: one kernel that runs an epoch on several threads, and the callbacks that it calls.

The matrix product, the loading of inputs, the loss and the optimizer's update are compiled separately and called by
address, so the kernel compiles once for each floating-point type.
"""
