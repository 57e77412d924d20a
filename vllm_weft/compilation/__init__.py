"""Graph rewrites, and the pipeline that orders them."""
