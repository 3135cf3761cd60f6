"""Servers on 127.0.0.1 for a folder: a web server, and the APIs of GCS, the Hugging Face Hub and WebHDFS.

The last three follow their services' published specs, as far as the real clients use them.
"""

import contextlib
import datetime
import gzip
import hashlib
import http.server
import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import urllib.parse
from collections import Counter
from pathlib import Path


class Web(http.server.SimpleHTTPRequestHandler):
    """Serves ranges, counts what it sends, and suffers the faults that a test queues on its server."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def parse_request(self):
        parsed = super().parse_request()
        if parsed:
            self.server.requests.append((self.command, self.path))
            url = urllib.parse.urlsplit(self.path)
            self.route, self.query = url.path, dict(urllib.parse.parse_qsl(url.query))
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return parsed

    def reply(self, status, body=b"", **headers):
        if not isinstance(body, bytes):
            body, headers["Content_Type"] = json.dumps(body).encode(), "application/json"
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def send_bytes(self, path, start=None, stop=None):
        span, size = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")), path.stat().st_size
        span = None if self.server.ignore_ranges else span
        if span:
            start, stop = int(span[1]), min(size, int(span[2] or size) + 1)
        fault = self.server.faults.pop() if span and self.server.faults else None
        start, stop = (start or 0) + (fault == "shifted"), (size if stop is None else stop) + (fault == "shifted")
        with open(path, "rb") as file:
            data = os.pread(file.fileno(), stop - start, start).ljust(min(size + 1, stop) - start if fault else 0)
        headers = {"ETag": f'"{path.stat().st_mtime_ns}"'}
        headers |= {"Content_Range": f"bytes {start}-{stop - 1}/{size}"} if span else {}
        if "gzip" in self.headers.get("Accept-Encoding", "") and self.server.offers_gzip:
            data, headers["Content_Encoding"] = gzip.compress(data), "gzip"
        self.server.sent[path.name] += len(data) * (self.command == "GET")
        time.sleep(1 if fault == "stall" else 0)
        self.close_connection = fault in ("stall", "reset", "cut")
        if fault not in ("stall", "reset"):
            headers |= {"Content_Length": len(data)} if fault == "cut" else {}
            data = data[: len(data) // 2] if fault in ("short", "cut") else data
            self.reply(503 if fault == "busy" else 206 if span else 200, data, **headers)

    def do_GET(self):
        if self.server.signature not in self.path:
            return self.reply(403)
        path = Path(self.translate_path(self.path))
        return self.send_bytes(path) if path.is_file() else getattr(super(), f"do_{self.command}")()

    do_HEAD = do_GET

    def below(self, prefix=""):
        root = Path(self.directory)
        files = (path for path in sorted(root.rglob("*")) if path.is_file())
        return {name: path for path in files if (name := str(path.relative_to(root))).startswith(prefix)}


class Gcs(Web):
    """The JSON API, for one bucket."""

    def described(self, name):
        status = Path(self.directory, name).stat()
        updated = datetime.datetime.fromtimestamp(status.st_mtime, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        fields = {"size": str(status.st_size), "generation": str(status.st_mtime_ns), "updated": updated}
        return {"kind": "storage#object", "bucket": "bucket", "name": name, "timeCreated": updated, **fields}

    def do_GET(self):
        name = urllib.parse.unquote(self.route.partition("/o/")[2])
        path = Path(self.directory, name)
        if not name:
            prefix, names = self.query.get("prefix", ""), self.below(self.query.get("prefix", ""))
            deeper = {name for name in names if self.query.get("delimiter") and "/" in name[len(prefix) :]}
            folders = sorted({prefix + name[len(prefix) :].partition("/")[0] + "/" for name in deeper})
            items = [self.described(name) for name in names if name not in deeper]
            return self.reply(200, {"kind": "storage#objects", "items": items, "prefixes": folders})
        if not path.is_file() or self.query.get("generation", "") not in ("", self.described(name)["generation"]):
            return self.reply(404, {"error": {"code": 404, "message": "No such object"}})
        if self.command == "DELETE":
            path.unlink()
            return self.reply(204)
        return self.send_bytes(path) if self.query.get("alt") == "media" else self.reply(200, self.described(name))

    do_DELETE = do_GET

    def do_POST(self):
        if self.query.get("uploadType") == "resumable" and "upload_id" not in self.query:
            name = urllib.parse.quote(self.query.get("name") or json.loads(self.body)["name"], safe="")
            return self.reply(200, Location=f"{self.server.url}{self.route}?upload_id={name}")
        if not (name := self.query.get("upload_id")):
            _, about, content, _ = self.body.split(b"--" + self.headers.get_boundary().encode())
            name, self.body = json.loads(about.partition(b"\n\n")[2])["name"], content.partition(b"\n\n")[2][:-1]
        (path := Path(self.directory, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.body)
        return self.reply(200, self.described(name))


class Hub(Web):
    """One dataset, `user/set`, with a folder for each commit. `server.head` names the latest."""

    def do_GET(self):
        pattern = r"(?:/api)?/datasets/user/set(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?"
        if not (asked := re.fullmatch(pattern, self.route)):
            return self.reply(404, {"error": "Repository not found"}, X_Error_Code="RepoNotFound")
        what, commit = asked[1], self.server.head if asked[2] in (None, "main") else asked[2]
        root, name = Path(self.directory, commit), urllib.parse.unquote(asked[3] or "")

        def described(path):
            oid = hashlib.sha1(path.read_bytes() if path.is_file() else b"").hexdigest()
            kind, size = ("file", path.stat().st_size) if path.is_file() else ("directory", 0)
            return {"type": kind, "oid": oid, "size": size, "path": str(path.relative_to(root))}

        if what in (None, "revision"):
            return self.reply(200, {"id": "user/set", "sha": commit})
        if what == "paths-info":
            text = self.body.decode()
            names = json.loads(text)["paths"] if text.startswith("{") else urllib.parse.parse_qs(text)["paths"]
            return self.reply(200, [described(root / each) for each in names if (root / each).exists()])
        if not (root / name).exists() or (root / name).is_file() != (what == "resolve"):
            return self.reply(404, {"error": "Entry not found"}, X_Error_Code="EntryNotFound")
        if what == "resolve":
            return self.send_bytes(root / name)
        deep = self.query.get("recursive", "").lower() == "true"
        return self.reply(200, [described(path) for path in sorted((root / name).glob("**/*" if deep else "*"))])

    do_POST = do_HEAD = do_GET


class WebHdfs(Web):
    """A name node that redirects to itself as the data node."""

    def do_GET(self):
        path, op = Path(self.directory + urllib.parse.unquote(self.route.removeprefix("/webhdfs/v1"))), self.query["op"]

        def described(each, suffix):
            kind, status = "FILE" if each.is_file() else "DIRECTORY", each.stat()
            return {
                "type": kind,
                "length": status.st_size,
                "modificationTime": status.st_mtime_ns,
                "pathSuffix": suffix,
            }

        if op in ("OPEN", "CREATE", "APPEND") and "namenoderpcaddress" not in self.query:
            return self.reply(307, Location=f"{self.server.url}{self.path}&namenoderpcaddress=here")
        if op in ("MKDIRS", "CREATE", "APPEND"):
            (path if op == "MKDIRS" else path.parent).mkdir(parents=True, exist_ok=True)
            if op != "MKDIRS":
                with open(path, "wb" if op == "CREATE" else "ab") as file:
                    file.write(self.body)
            return self.reply(201 if op == "CREATE" else 200, {"boolean": True})
        if op in ("DELETE", "RENAME"):
            target = Path(self.directory + self.query.get("destination", ""))
            if done := path.exists() and (op == "DELETE" or not target.exists()):
                path.unlink() if op == "DELETE" else path.rename(target)
            return self.reply(200, {"boolean": done})
        if not path.exists():
            return self.reply(404, {"RemoteException": {"exception": "FileNotFoundException", "message": "Absent"}})
        if op == "OPEN":
            start = int(self.query.get("offset", 0))
            return self.send_bytes(path, start, start + int(self.query.get("length", 2**30)))
        if op == "LISTSTATUS":
            statuses = (
                [described(each, each.name) for each in path.iterdir()] if path.is_dir() else [described(path, "")]
            )
            return self.reply(200, {"FileStatuses": {"FileStatus": statuses}})
        return self.reply(200, {"FileStatus": described(path, "")})

    do_PUT = do_POST = do_DELETE = do_GET


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        pass  # clients hang up


@contextlib.contextmanager
def serving(folder, handler=Web):
    server = Server(("127.0.0.1", 0), lambda *arguments: handler(*arguments, directory=str(folder)))
    server.faults, server.sent, server.requests, server.signature = [], Counter(), [], ""
    server.ignore_ranges = server.offers_gzip = False
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def seaweed(folder):
    """SeaweedFS's S3 server, with the bucket `bucket`. This gives the `storage_options` for it."""
    import fsspec

    keys = {
        "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    Path(folder, "s3.json").write_text(json.dumps({"identities": [{"name": "tests", **keys}]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = [f"-{name}={port}" for name, port in zip(names, free_ports(len(names)))]
    command = [shutil.which("weed"), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", *ports]
    command += [f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=64"]
    command += ["-master.telemetry=false", "-master.raftHashicorp", "-master.electionTimeout=1s"]
    options = {"endpoint_url": f"http://127.0.0.1:{ports[0].partition('=')[2]}", "key": "dummy", "secret": "dummy"}
    with open(f"{folder}/log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process:
        try:
            for _ in range(600):
                assert process.poll() is None, Path(log.name).read_text()[-2000:]
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", ports[0].partition("=")[2])):
                    break
                time.sleep(0.1)
            fsspec.filesystem("s3", **options).mkdir("bucket")
            yield options
        finally:
            process.kill()
