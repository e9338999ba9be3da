"""Recognise a text or a file without keeping it."""

import hashlib


def digest(data: str | bytes) -> str:
    """Learners' and instructors' stored files hold these, so it never changes."""
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:16]
