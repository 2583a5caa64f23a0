"""Writing a file so that it is whole or absent."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from jbench.errors import JbenchError


def write_atomically(
    path: Path, content: bytes | str, advice: str = "Free some space, or choose another folder.", durable: bool = True
) -> None:
    """`durable` also waits for the disk, so that the file survives a power cut."""
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise JbenchError(f"Cannot write to {path.parent}: {error.strerror}. {advice}") from error
