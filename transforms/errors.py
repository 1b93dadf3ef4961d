"""Mistakes in what a user gave, as opposed to bugs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """Names the file or setting, the cause and the remedy. The workflows show it without a traceback."""


class Problems:
    """Gathers the mistakes in many files, so that one attempt shows them all."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        self.messages.append(message)

    @contextmanager
    def collected(self, path: Path | None = None) -> Iterator[None]:
        """Note a mistake and carry on. With a ``path``, do the same when the system fails on that file."""
        try:
            yield
        except InputError as error:
            self.add(str(error))
        except (OSError, MemoryError, RuntimeError) as error:
            is_memory = isinstance(error, MemoryError) or "memory" in str(error).lower()
            if path is None or not (is_memory or isinstance(error, OSError)):
                raise
            self.add(f"{path} needs more memory than there is. Crop it." if is_memory else f"{path} failed: {error}.")

    def raise_if_any(self, outcome: str) -> None:
        messages = list(dict.fromkeys(self.messages))
        if len(messages) == 1:
            raise InputError(f"{outcome} {messages[0]}")
        if messages:
            listed = "".join(f"\n- {message}" for message in messages)
            raise InputError(
                f"{len(messages)} problems:{listed}\n{outcome} Correct what is listed above, and run again."
            )
