"""Decides which kernels run for which token counts. `plan.select_kernels` is the entry point."""
