"""Kernels derived from the losses' own formulas.

    tracing, operators, formulas   run a loss and its backward pass on tensors that hold formulas for their elements
    graph, functions               those formulas, as arithmetic on single numbers
    program, schedule              what to store and to total, and the loops that do it
    llvm, machine                  the loops as vector code, compiled and cached
    kernel, library, running       making kernels when they are worth it, and running them

A kernel loads the inputs as they are, computes in float64 registers and stores once. It declines a block in which it
meets a rare branch or a result that is not finite, and autograd then computes that block.
"""
