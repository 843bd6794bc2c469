"""Predicted sizes and times, in no more digits than they deserve."""

from hotcold.offline.job import Job


def amount(size: float) -> str:
    """From bytes."""
    if size >= 1e9:
        return f"{size / 1e9:,.{2 if size < 1e10 else 1}f} GB"
    return f"{size / 1e6:.{1 if size < 1e7 else 0}f} MB"


def duration(seconds: float) -> str:
    if seconds < 45:
        return "under a minute"
    if (minutes := round(seconds / 60)) < 100:
        return "about a minute" if minutes == 1 else f"about {minutes} minutes"
    return f"about {seconds / 3600:,.1f} hours"


def size_name(job: Job) -> str:
    if job.imported:
        return "its own rows"
    return f"{job.recipe.bits:g} bits" if job.recipe.weights == "trellis" else job.recipe.weights
