"""Private names of Inductor's cache directory, and the tensors that it compiles with."""

from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._subclasses import FakeTensor

__all__ = ["FakeTensor", "cache_dir", "write_atomic"]
