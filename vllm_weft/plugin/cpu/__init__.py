"""The CPU platform: what the official vLLM wheel lacks to generate with no accelerator."""
