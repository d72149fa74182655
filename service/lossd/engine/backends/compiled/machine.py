"""From LLVM's language to code that this processor runs, by way of a cache on disk."""

import os
import platform
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from lossd.engine.backends.compiled import disk_cache
from lossd.engine.backends.compiled.graph import UnsupportedError

# Code is never unloaded. A call that would need a further kernel runs on autograd.
MOST_KERNELS = 2048


class Target(NamedTuple):
    """A family of processors, so that a cache made on one machine serves others."""

    cpu: str
    lanes: int  # several registers of float64, so that one can be worked on while the others wait
    needs: tuple[str, ...] = ()
    features: str = ""


_X86_TUNING = "+prefer-no-gather,+prefer-no-scatter,-prefer-256-bit"
_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_X86 = (Target("x86-64-v4", 16, _AVX2 + _AVX512, _X86_TUNING), Target("x86-64-v3", 16, _AVX2, _X86_TUNING))
_ARM = (Target("generic", 8),)
TARGETS = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}.get(platform.machine(), ())

_loaded: dict[str, Mapping[str, int]] = {}  # each owns its code
_lock = threading.Lock()  # held around LLVM, whose own lock a forked child would inherit as taken
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
def host() -> Target:
    with _lock:
        features = _llvm().get_host_cpu_features() if any(target.needs for target in TARGETS) else {}
    for target in TARGETS:
        if all(map(features.get, target.needs)):
            return target
    raise UnsupportedError("a processor without vector instructions that lossd knows")


def is_loaded(name: str) -> bool:
    return name in _loaded


def load(name: str, source: str) -> Mapping[str, int]:
    """The address of each function. `name` stands for the source, which is compiled and loaded only once."""
    if name not in _loaded:
        target = host()
        with _lock:
            if len(_loaded) >= MOST_KERNELS:
                raise UnsupportedError(f"over {MOST_KERNELS} kernels")
            if name not in _loaded:
                _loaded[name] = _link(name, source, target)
    return _loaded[name]


def machine_code(source: str, target: Target) -> bytes:
    """The key is all that goes into the code, so what the cache holds cannot be stale."""
    key = repr((source, target, _llvm().llvm_version_info, _llvm().get_process_triple()))
    if (code := disk_cache.read(key)) is None:
        disk_cache.write(key, code := _compile(source, target))
    return code


def _compile(source: str, target: Target) -> bytes:
    llvm, machine = _llvm(), _target_machine(target)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


def _link(name: str, source: str, target: Target) -> Any:
    builder = _llvm().JITLibraryBuilder().add_object_img(machine_code(source, target)).add_current_process()
    for line in source.splitlines():
        if line.startswith("define "):
            builder.export_symbol(line.partition("@")[2].partition("(")[0])
    return builder.link(_linker(), name)


def _target_machine(target: Target) -> Any:
    family = _llvm().Target.from_triple(_llvm().get_process_triple())
    return family.create_target_machine(target.cpu, target.features, reloc="pic", codemodel="small")


@cache
def _linker() -> Any:
    return _llvm().create_lljit_compiler(use_jit_link=True)


@cache
def _llvm() -> Any:
    """Imported late, since it takes memory that a process with no kernel does not need."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding
