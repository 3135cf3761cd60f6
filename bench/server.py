"""`python -m bench.server folder port delay`: a web server that waits before each reply, and counts what it sends."""

import asyncio
import functools
import os
import sys

from aiohttp import web

sent = 0
descriptor = functools.cache(lambda path: os.open(os.path.join(sys.argv[1], path), os.O_RDONLY))


async def serve(request):
    global sent
    if request.path == "/sent":
        return web.json_response(sent)
    try:
        status = os.fstat(file := descriptor(request.path[1:]))
    except FileNotFoundError:
        return web.Response(status=404)
    headers = {"ETag": f'"{status.st_mtime_ns}"'}
    await asyncio.sleep(float(sys.argv[3]))
    if request.method == "HEAD":
        return web.Response(headers=headers | {"Content-Length": str(status.st_size)})
    start, stop, _ = request.http_range.indices(status.st_size)
    sent += stop - start
    headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
    return web.Response(status=206, body=os.pread(file, stop - start, start), headers=headers)


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.get("/{path:.*}", serve)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]), print=None, backlog=1024)
