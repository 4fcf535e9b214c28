"""The command line against a stand-in for the hub, on this machine."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

pytestmark = pytest.mark.interfaces


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        code = "GatedRepo" if "gated" in self.path else "RepoNotFound"
        body = json.dumps({"error": "No."}).encode()
        self.send_response(401)
        self.send_header("X-Error-Code", code)
        self.send_header(
            "X-HF-Warning",
            "unauthenticated; You are sending unauthenticated requests to the HF Hub.",
        )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "offline", "message"),
    [
        ("some/gated", "0", "some/gated is gated. Accept its terms"),
        ("some/absent", "0", "neither a folder nor a model on the hub"),
        ("some/absent", "1", "offline mode is enabled"),
    ],
)
def test_a_model_that_the_hub_does_not_give_is_one_line(tmp_path, name, offline, message):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
        }
        done = subprocess.run(
            [sys.executable, "-m", "tunix_like", "generate", "--model", name, "--prompt", "Hi"],
            env=os.environ | settings | {"HF_HUB_OFFLINE": offline, "NO_PROXY": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        server.shutdown()
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and message in done.stderr, (
        done.stderr
    )
