"""Undoes the binding of the main thread that OMP_PROC_BIND or OMP_PLACES causes."""

import ctypes
import os


def restore_affinity() -> None:
    """Let this thread run on all of OpenMP's places.

    Each copy of libgomp, such as torch's or sentencepiece's, binds the main thread to the first
    place as it loads. The engine's processes and thread pool would inherit that one core.
    """
    openmp = ctypes.CDLL(None)
    cpus: set[int] = set()
    for place in range(openmp.omp_get_num_places() if hasattr(openmp, "omp_get_num_places") else 0):
        cpu_ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cpu_ids)
        cpus.update(cpu_ids)
    if cpus:
        os.sched_setaffinity(0, cpus)
