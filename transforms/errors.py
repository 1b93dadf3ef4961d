"""Mistakes in what a user gave, as opposed to bugs."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Names the file or setting, the cause and the remedy. The workflows show it without a traceback."""


class Problems:
    """Gathers the mistakes in many files, so that one attempt shows them all."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        self.messages.append(message)

    @contextmanager
    def collected(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.add(str(error))

    def raise_if_any(self, outcome: str) -> None:
        messages = list(dict.fromkeys(self.messages))
        if len(messages) == 1:
            raise InputError(f"{outcome} {messages[0]}")
        if messages:
            listed = "".join(f"\n- {message}" for message in messages)
            raise InputError(
                f"{len(messages)} problems:{listed}\n{outcome} Correct what is listed above, and run again."
            )
