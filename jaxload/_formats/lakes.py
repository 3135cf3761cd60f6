"""What the folders around Parquet files say of them: partitions, and the logs of table formats."""

import json
import re
import urllib.parse
from typing import Any

from jaxload._formats.arrow_types import pa
from jaxload._storage.listing import Listing, Storage
from jaxload._storage.paths import shown

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions(listing: Listing) -> dict[str, Any]:
    """The columns that folders such as `label=0/` stand for, each as an Arrow array with a value for each file."""
    folders = [shown(path)[len(shown(listing.root)) :].split("/")[:-1] for path in listing.paths]
    found = [dict(map(urllib.parse.unquote, name.split("=", 1)) for name in names if "=" in name) for names in folders]  # type: ignore
    columns = {}
    for name in dict.fromkeys(name for each in found for name in each):
        values: list[Any] = [None if each.get(name, _NULL) == _NULL else each[name] for each in found]
        if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", value) for value in values if value is not None):
            values = [value and int(value) for value in values]
        columns[name] = pa.array(values)
    return columns


def refuse_stale_files(storage: Storage, listing: Listing) -> None:
    """A table format's folder keeps files that are no longer part of the table. Only its log says which."""
    root = listing.root
    while re.search(r"/[^/]+=[^/]*/$|/data/$", root) and not _log_in(storage, root):  # a part of a table
        root = root[: root.rfind("/", 0, -1) + 1]
    log = _log_in(storage, root)
    if log == "Delta":
        live = _live_files(storage, root)
        if live is not None and all(path[len(root) :] in live for path in listing.paths):
            return
    remedy = {"Delta": "deltalake.DeltaTable(path).to_pyarrow_table()"}.get(str(log), "its own library")
    if log:
        raise ValueError(
            f"{shown(root)} is a table of {log}, whose files may hold rows that have been deleted or replaced. Read it "
            f"with {remedy} and jaxload.from_arrow, or pass from_parquet a list of its live files."
        )


def _log_in(storage: Storage, folder: str) -> str | None:
    try:
        names = storage.at(folder).names(folder)
    except PermissionError:
        return None
    if "metadata" in names and any(x.endswith(".metadata.json") for x in storage.at(folder).names(f"{folder}metadata")):
        return "Iceberg"
    return "Delta" if "_delta_log" in names else "Hudi" if ".hoodie" in names else None


def _live_files(storage: Storage, root: str) -> set[str] | None:
    """A Delta table's files, by its commits. None if those do not tell, or if a file alone does not give its rows."""
    log = f"{root}_delta_log"
    commits = sorted(name for name in storage.at(log).names(log) if re.fullmatch(r"\d+\.json", name))
    live = set()
    for data in storage.read_all([f"{log}/{name}" for name in commits]):
        for action in map(json.loads, filter(bytes.strip, data.split(b"\n"))):
            mapping = action.get("metaData", {}).get("configuration", {}).get("delta.columnMapping.mode", "none")
            if action.get("add", {}).get("deletionVector") or mapping != "none":
                return None
            if "add" in action:
                live.add(urllib.parse.unquote(action["add"]["path"]))
            elif "remove" in action:
                live.discard(urllib.parse.unquote(action["remove"]["path"]))
    return live
