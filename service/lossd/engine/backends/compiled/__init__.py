"""Kernels derived from the losses' own formulas.

    tracing, operators, formulas      run a loss and its backward pass on tensors that hold formulas for their elements
    graph, functions                  those formulas, as arithmetic on single numbers
    program, schedule, shortcuts      what to store and to total, the loops that do it, and what they can leave out
    codegen, loops, accumulators, ir  the loops as vector code, in LLVM's language
    machine, disk_cache, warming      compiling that code, and keeping it
    kernel, library, state, running   making kernels when they are worth it, keeping them fresh, and running them

A kernel loads the inputs as they are, computes in float64 registers and stores once. It declines a block in which it
meets an illegal value, a branch of Python's that was not traced or a result that is not finite. Autograd then
computes that block.
"""
