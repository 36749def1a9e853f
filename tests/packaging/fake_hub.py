"""As much of the Hugging Face Hub as kernel repositories use, in memory, on a loopback port."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_for_the_fake_hub"
REPO = r"(?P<repo>[^/]+/[^/]+)"


def sha1(data):
    return hashlib.sha1(data).hexdigest()


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {"0" * 40: {}}  # the files of each
        self.branches = {}  # by repository, then by name
        self.requests = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def files(self, repo, revision):
        return self.commits[self.branches[repo].get(revision, revision)]

    def environment(self, home):
        """Keeps a client to this server, and away from the user's cache and token."""
        unset = [
            "HF_HUB_CACHE",
            "HF_HUB_OFFLINE",
            "HF_TOKEN_PATH",
            "KERNELS_CACHE",
            "LOCAL_KERNELS",
        ]
        return dict.fromkeys(unset) | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": home,
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }


class Handler(BaseHTTPRequestHandler):
    def create_repo(self):
        request = json.loads(self.body)
        assert request["type"] == "kernel"
        repo = f"{request['organization']}/{request['name']}"
        status = 409 if repo in self.server.branches else 200
        self.server.branches.setdefault(repo, {"main": "0" * 40})
        self.reply({"url": f"{self.server.url}/kernels/{repo}"}, status)

    def create_branch(self, repo, name):
        branches = self.server.branches[repo]
        status = 409 if name in branches else 200
        branches.setdefault(name, branches["main"])
        self.reply({}, status)

    def check_card(self):
        self.reply({"errors": [], "warnings": []})

    def preupload(self, repo):
        answer = {"uploadMode": "regular", "shouldIgnore": False}
        self.reply(
            {"files": [answer | {"path": f["path"]} for f in json.loads(self.body)["files"]]}
        )

    def commit(self, repo, branch):
        files = dict(self.server.files(repo, branch))
        for operation in map(json.loads, self.body.splitlines()):
            value = operation["value"]
            if operation["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif operation["key"] == "deletedFile":
                del files[value["path"]]
        oid = self.server.branches[repo][branch] = sha1(b"%d" % len(self.server.commits))
        self.server.commits[oid] = files
        self.reply(
            {"commitOid": oid, "commitUrl": f"{self.server.url}/kernels/{repo}/commit/{oid}"}
        )

    def organization(self, name):
        self.reply({"name": name, "trustedKernelPublisher": False})

    def refs(self, repo):
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": oid}
            for name, oid in self.server.branches[repo].items()
        ]
        self.reply({"branches": branches, "tags": [], "converts": []})

    def info(self, repo, revision):
        self.reply({"id": repo, "sha": self.server.branches[repo].get(revision, revision)})

    def tree(self, repo, revision, folder):
        prefix = f"{folder}/" if folder else ""
        recursive = self.query.get("recursive", [""])[0].lower() == "true"
        entries = {}
        for path, contents in self.server.files(repo, revision).items():
            child, deeper, _ = path.removeprefix(prefix).partition("/")
            if path.startswith(prefix) and deeper and not recursive:
                entries[prefix + child] = {"type": "directory", "oid": "0" * 40}
            elif path.startswith(prefix):
                entries[path] = {"type": "file", "oid": sha1(contents), "size": len(contents)}
        self.reply([entry | {"path": path} for path, entry in entries.items()])

    def download(self, repo, revision, path):
        contents = self.server.files(repo, revision)[path]
        self.send(contents, 200, {"ETag": f'"{sha1(contents)}"', "X-Repo-Commit": revision})

    ROUTES = (
        (r"POST /api/repos/create", create_repo),
        (r"POST /api/validate-yaml", check_card),
        (rf"POST /api/kernels/{REPO}/branch/(?P<name>.+)", create_branch),
        (rf"POST /api/kernels/{REPO}/preupload/.+", preupload),
        (rf"POST /api/kernels/{REPO}/commit/(?P<branch>.+)", commit),
        (r"GET /api/organizations/(?P<name>[^/]+)/.*", organization),
        (rf"GET /api/kernels/{REPO}/refs", refs),
        (rf"GET /api/kernels/{REPO}/revision/(?P<revision>.+)", info),
        (rf"GET /api/kernels/{REPO}/tree/(?P<revision>[^/]+)/?(?P<folder>.*)", tree),
        (rf"(?:GET|HEAD) /kernels/{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", download),
    )

    def dispatch(self):
        address = urlsplit(self.path)
        self.query = parse_qs(address.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command} {unquote(address.path)}"
        self.server.requests.append(request)
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        try:
            for pattern, answer in self.ROUTES:
                if match := re.fullmatch(pattern, request):
                    return answer(self, **match.groupdict())
        except KeyError:
            pass
        return self.reply({"error": f"Not found: {request}"}, 404)

    do_GET = do_HEAD = do_POST = dispatch

    def reply(self, value, status=200):
        self.send(json.dumps(value).encode(), status, {"Content-Type": "application/json"})

    def send(self, contents, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(contents))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(contents)

    def log_message(self, *_):
        pass
