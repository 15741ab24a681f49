"""Formatting times for display."""


def format_timestamp(seconds: float) -> str:
    """Format `seconds` as M:SS.S or H:MM:SS.S."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    hours, minutes = divmod(minutes, 60)
    return (f"{hours}:{minutes:02}" if hours else str(minutes)) + f":{tenths / 10:04.1f}"
