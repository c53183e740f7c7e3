"""A stand-in for the Hub on loopback: enough of its API to create a repository, commit to it and download."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

COMMIT = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in (("Content-Length", len(body)), ("X-Repo-Commit", COMMIT), *headers):
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        path, body = urlparse(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        url = f"{self.server.url}/team/model"
        if path == "/api/repos/create":
            self.reply({"url": url})
        elif path == "/api/validate-yaml":
            self.reply({})
        elif "/preupload/" in path:
            files = json.loads(body)["files"]
            self.reply({"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]})
        elif "/commit/" in path:
            for item in map(json.loads, body.splitlines()):
                if item["key"] == "file":
                    self.server.files[item["value"]["path"]] = base64.b64decode(item["value"]["content"])
            self.reply({"commitUrl": f"{url}/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.reply({}, 404)

    def do_GET(self):
        path, files = urlparse(self.path).path, self.server.files
        wanted = re.fullmatch(r"/team/model/resolve/\w+/(.+)", path)
        if wanted and wanted[1] in files:
            self.reply(files[wanted[1]], headers=[("ETag", f'"{hashlib.sha1(files[wanted[1]]).hexdigest()}"')])
        elif re.fullmatch(r"/api/models/team/model(/revision/\w+)?", path):
            self.reply({"id": "team/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})
        elif path.endswith("/auth-check/write"):
            self.reply({}, 403 if self.server.is_read_only else 200)
        elif path.startswith("/api/models/team/model/tree/"):
            self.reply(
                [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            )
        else:
            self.reply({}, 404, [("X-Error-Code", "EntryNotFound")])

    do_HEAD = do_GET


@contextlib.contextmanager
def serve():
    """Holds the one repository team/model, whose contents are in `.files`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        server.is_read_only = False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
