"""A GPU made of NumPy: a stand-in for the CUDA driver that executes the PTX of each launch.

It shows that compiled kernels compute the right values, stay within their buffers, keep their
promises of alignment, and are launched as their entry points demand. It cannot show races, the
error of the hardware's approximate instructions, faults of ptxas, or speed.
"""
