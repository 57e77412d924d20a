"""Decides which kernels and passes run for which token counts. `plan.get_plan` is the result."""
