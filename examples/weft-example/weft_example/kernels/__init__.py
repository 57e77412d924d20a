"""The back end `example`. Each module is named after the file of the ops that it implements."""


def unavailable(device_type: str) -> str | None:
    """Why it cannot run on this kind of device, or None if it can."""
    return None if device_type in ("cpu", "cuda") else f"it does not run on {device_type}"
