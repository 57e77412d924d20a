"""Every private name of vLLM, torch and Triton that the plugin uses, and every patch."""
