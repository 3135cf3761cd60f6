"""Telling bad data from a fault of the storage."""

import contextlib
import traceback
from collections.abc import Iterator

# Their errors are not all OSErrors.
_NETWORK_CLIENTS = {"aiohttp", "azure", "botocore", "gcsfs", "grpc", "http", "httpx", "httpx2", "urllib3"}


def is_storage_fault(error: BaseException | None) -> bool:
    """Whether `error`, or what caused it, says that the bytes could not be had, as opposed to being wrong."""
    if error is None or isinstance(error, DamagedFile):
        return False
    module = type(error).__module__
    if isinstance(error, OSError) and not error.errno:  # Pillow raises these for damaged pictures
        frames = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        return not (frames and frames[-1].startswith("PIL."))
    if isinstance(error, OSError) or module.partition(".")[0] in _NETWORK_CLIENTS or module.startswith("google.a"):
        return True
    return is_storage_fault(error.__cause__ or error.__context__)


def is_bad_row(error: BaseException) -> bool:
    """Whether `error` can be put down to the row that was being read."""
    return isinstance(error, Exception) and not (
        isinstance(error, MemoryError | ImportError) or is_storage_fault(error)
    )


class StorageError(OSError):
    """A file could not be reached, or is not what it was."""


class DamagedFile(ValueError):
    """A file's bytes arrived, and are not what its format calls for."""


@contextlib.contextmanager
def blaming(name: str, remedy: str = "Check its format, or copy it again.") -> Iterator[None]:
    """Put a file's name into the errors of a library that reads it."""
    try:
        yield
    except (MemoryError, ImportError, StorageError):
        raise
    except Exception as error:
        if name in str(error) and not isinstance(error, EOFError):
            raise
        if isinstance(error, OSError) and error.errno:  # the system's fault, not the file's
            error.add_note(f"Raised while reading {name}.")
            raise
        raise DamagedFile(f"{name} cannot be read: {str(error).rstrip('.')}. {remedy}") from error
