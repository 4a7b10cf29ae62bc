def register() -> str | None:
    return None
