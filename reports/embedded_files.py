"""Files that a page carries inside itself: downloads, packed data and JavaScript modules."""

import base64
import zlib
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from reports.table_formats import DisplayTable

_MAX_DOWNLOAD_BYTES = 5_000_000  # of one file, after compression and base64
_FORMAT_NAMES = {".csv": "CSV", ".tex": "LaTeX", ".md": "Markdown", ".svg": "SVG", ".pdf": "PDF"}


class Download(NamedTuple):
    file_name: str
    format_name: str
    is_embedded: bool  # False if it exceeds _MAX_DOWNLOAD_BYTES


class EmbeddedFiles:
    """Compressed files by name, which templates/scripts/embedded_files.js reads."""

    def __init__(self) -> None:
        self.contents: dict[str, str] = {}

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.contents.values()))

    def add_file(self, name: str, content: bytes) -> None:
        self.contents[name] = base64.b64encode(zlib.compress(content, 4)).decode()

    def add_download(self, file_name: str, content: bytes) -> Download:
        """Embed `content` unless it is too large, and return its entry for a download button."""
        self.add_file(file_name, content)
        if len(self.contents[file_name]) > _MAX_DOWNLOAD_BYTES:
            del self.contents[file_name]
        format_name = _FORMAT_NAMES[Path(file_name).suffix]
        return Download(file_name, format_name, file_name in self.contents)

    def add_path_downloads(self, paths: list[Path]) -> list[Download]:
        """Return a download for each of `paths` that exists."""
        return [self.add_download(path.name, path.read_bytes()) for path in paths if path.exists()]

    def add_table_downloads(self, table: DisplayTable) -> list[Download]:
        """Return the CSV and LaTeX downloads of `table`."""
        texts = {"csv": table.format_csv(), "tex": table.format_latex()}
        return [
            self.add_download(f"table-{table.name}.{suffix}", text.encode())
            for suffix, text in texts.items()
        ]


def build_import_map(module_names: tuple[str, ...] = ()) -> dict[str, dict[str, str]]:
    """Return an import map of `module_names` in templates/scripts, by default all, as data URIs.

    The modules import each other by name, so the page needs neither a bundler nor a second file.
    """
    imports = {}
    for file in resources.files("reports").joinpath("templates", "scripts").iterdir():
        name = file.name.removesuffix(".js")
        if file.name.endswith(".js") and name in (module_names or [name]):
            source = file.read_bytes() + f"//# sourceURL={file.name}".encode()
            imports[name] = f"data:text/javascript;base64,{base64.b64encode(source).decode()}"
    return {"imports": imports}
