"""What an import assumed and skipped in one bag."""

from collections import Counter


class ImportLog:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self._skipped: Counter[str] = Counter()

    def count_skipped(self, description: str, count: int = 1) -> None:
        self._skipped[description] += int(count)

    def format_lines(self) -> list[str]:
        """Return the notes, then one line for each kind of skipped data."""
        skipped = [f"Skipped {count:,} x {kind}" for kind, count in self._skipped.items() if count]
        return [*dict.fromkeys(self.notes), *skipped]
