"""Reading lines of text, and writing files that survive a crash."""

import contextlib
import os
import sys
from pathlib import Path

from .command_line import UsageError


def split_lines(data: bytes, name: object) -> list[str]:
    """Only a line feed ends a line, so that parallel files stay aligned as `wc -l` counts them.

    Saved runs hold a checksum of these lines, so any change here needs a new state version.
    """
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{name} holds NUL characters, as UTF-16 does. Save the file as UTF-8.")
    if "\r" in text.strip() and "\n" not in text:
        raise UsageError(f"{name} ends its lines with a bare CR. Save it with LF or CRLF.")
    return [" ".join(line.split()) for line in text.removesuffix("\n").split("\n")] if text else []


def read_lines(path: Path) -> list[str]:
    return split_lines(path.read_bytes(), path)


def write_whole(path: Path, data: bytes) -> None:
    """The file is either the old one or the new one, whenever the process dies."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"could not write {path}: {error.strerror or error}") from None
    finally:
        if partial.is_file():
            partial.unlink()  # on a full disk, it holds the space that the next try needs


def write_output(text: str) -> None:
    """To standard output, as UTF-8 in any locale. A full disk shows here, and not at exit."""
    try:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
    except OSError as error:
        with contextlib.suppress(OSError):
            sys.stdout.close()  # or Python would try again as it exits
        raise UsageError(f"could not write the output: {error.strerror}") from None
