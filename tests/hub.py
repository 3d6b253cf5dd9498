"""A stand-in for the Hugging Face Hub."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub

COMMIT = "1f" * 20


@contextmanager
def loopback_hub(tmp_path, monkeypatch):
    """A hub on the loopback interface, which serves the folders in `repositories` by their ids."""
    state = SimpleNamespace(repositories={}, down=False, gated=False, asked=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name, _, rest = self.path[1:].partition("/resolve/")
            (revision, _, file), folder = rest.partition("/"), state.repositories.get(name)
            error = "RepoNotFound" if folder is None else None if (folder / file).is_file() else "EntryNotFound"
            error = error if revision in ("main", COMMIT) else "RevisionNotFound"
            error = "GatedRepo" if state.gated and file != "README.md" else error
            state.asked.append(file)
            data = b"" if error else (folder / file).read_bytes()
            self.send_response(403 if state.down else 401 if error == "GatedRepo" else 404 if error else 200)
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest(), "X-Error-Code": error}
            for key, value in ({} if state.down else headers).items():
                if value:
                    self.send_header(key, value)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        state.unplug = lambda: (server.shutdown(), server.server_close())
        with huggingface_hub.utils.disable_progress_bars():
            yield state
        server.shutdown()
