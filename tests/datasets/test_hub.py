import json
import logging
import os
import random
import subprocess
import sys
import threading
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from insidellms_ray.datasets.loaders import load_hf_dataset
from insidellms_ray.errors import ConfigError

OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40
DATASET_CARD = """---
configs:
- config_name: sums
  data_files: [{split: test, path: sums.jsonl}, {split: dev, path: words.jsonl}]
- config_name: words
  data_files: [{split: train, path: words.jsonl}]
---
"""


def get_repository_files(commit):
    return {
        "README.md": DATASET_CARD,
        "sums.jsonl": "".join(json.dumps({"Question": f"{commit[0]}{index}"}) + "\n" for index in range(3)),
        "words.jsonl": '{"Question": "word"}\n',
    }


@pytest.fixture
def data_dir(tmp_path):
    (tmp_path / "org/quiz").mkdir(parents=True)
    for name, text in get_repository_files(OLD_COMMIT).items():
        (tmp_path / "org/quiz" / name).write_text(text)
    return tmp_path


def test_data_directory_replaces_the_hub_without_output(data_dir, capfd, monkeypatch):
    monkeypatch.setenv("INSIDELLMS_DATA_DIR", str(data_dir))
    assert [row["question"] for row in load_hf_dataset("org/quiz", subset="sums")] == ["a0", "a1", "a2"]
    assert load_hf_dataset("org/quiz", "test[1:2]", "sums") == [{"Question": "a1"}]
    assert load_hf_dataset("org/quiz", subset="words") == [{"Question": "word"}]
    assert capfd.readouterr() == ("", "")


def test_edited_file_in_data_directory_is_reloaded(data_dir):
    assert load_hf_dataset("org/quiz", subset="sums", data_dir=data_dir)[0] == {"Question": "a0"}
    (data_dir / "org/quiz/sums.jsonl").write_text(get_repository_files(NEW_COMMIT)["sums.jsonl"])
    assert load_hf_dataset("org/quiz", subset="sums", data_dir=data_dir)[0] == {"Question": "b0"}


def test_loading_preserves_process_wide_state(data_dir):
    import datasets
    import numpy as np
    from huggingface_hub.utils import are_progress_bars_disabled

    def get_state():
        return (
            (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
            (dict(os.environ), list(warnings.filters)),
            [logging.getLogger(name).level for name in ("", "datasets", "huggingface_hub")],
            (are_progress_bars_disabled(), datasets.utils.are_progress_bars_disabled()),
            (datasets.config.HF_HUB_OFFLINE, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS),
        )

    state = get_state()
    load_hf_dataset("org/quiz", subset="sums", data_dir=data_dir)
    with pytest.raises(ConfigError):
        load_hf_dataset("org/quiz", subset="absent", data_dir=data_dir)
    assert get_state() == state


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "org/quizz"}, "Did you mean 'org/quiz'"),
        ({"subset": "sum"}, "no subset 'sum'. Did you mean 'sums'"),
        ({"subset": None}, "needs a `subset`. Choose from: sums, words"),
        ({"split": "train"}, "no split 'train'. Choose from: dev, test"),
    ],
)
def test_missing_dataset_subset_or_split_is_named(data_dir, options, message):
    with pytest.raises(ConfigError, match=message):
        load_hf_dataset(**{"name": "org/quiz", "subset": "sums", **options}, data_dir=data_dir)


class HubHandler(BaseHTTPRequestHandler):
    """Serves the Hub routes that loading a dataset uses. Some revisions simulate failures."""

    def handle_request(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        self.server.paths.append(path)
        route, revision, name = [*path.partition("org/quiz")[2].split("/")[1:], "", "", ""][:3]
        if revision == "limited" or (revision == "recovering" and self.server.paths.count(path) < 3):
            return self.send_body(429, "{}")
        if revision == "undownloadable":
            return self.send_body(200, json.dumps({"id": "org/quiz", "sha": "c" * 40}))
        if revision == "c" * 40:
            return self.send_body(400, "{}")
        if revision in ("v1", OLD_COMMIT):
            commit = OLD_COMMIT
        elif "org/quiz" in path and revision in ("", "main", "recovering", NEW_COMMIT):
            commit = NEW_COMMIT
        else:
            return self.send_body(
                404, "{}", error="RevisionNotFound" if "org/quiz" in path else "RepoNotFound"
            )
        files = get_repository_files(commit)
        if route == "resolve" and name in files:
            return self.send_body(200, files[name], commit)
        if name:
            return self.send_body(404, "", commit, "EntryNotFound")
        listing = [
            {"type": "file", "path": key, "size": len(text), "oid": commit} for key, text in files.items()
        ]
        body = listing if route in ("tree", "paths-info") else {"id": "org/quiz", "sha": commit}
        return self.send_body(200, json.dumps(body))

    do_GET = do_HEAD = do_POST = handle_request

    def send_body(self, status, body, commit=NEW_COMMIT, error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{abs(hash(body))}"')
        self.send_header("Retry-After", 0)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


OPEN_SCRIPT = """
import json, pathlib, sys
from insidellms_ray.config.sources import DatasetConfig
from insidellms_ray.datasets.sources import open_dataset
from insidellms_ray.errors import ConfigError
for options in json.loads(sys.argv[1]):
    try:
        dataset = open_dataset(DatasetConfig(**{"name": "org/quiz", "subset": "sums", **options}), pathlib.Path())
        print(next(dataset.read())[1]["question"], dataset.info["revision"])
    except ConfigError as error:
        print(str(error).replace("\\n", " "))
"""


def test_revision_is_resolved_online_and_the_cache_is_used_only_offline(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.paths = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    # The libraries read HF_ENDPOINT at import time, so each step runs in a new process.
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}

    def open_datasets(*cases):
        command = [sys.executable, "-c", OPEN_SCRIPT, json.dumps(cases)]
        process = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=240)
        assert all("Using the cache" in line for line in process.stderr.splitlines()), process.stderr
        return process.stdout.splitlines()

    try:
        old, new, unknown_name, unknown_revision, unknown_subset = open_datasets(
            {"revision": "v1"}, {}, {"name": "org/other"}, {"revision": "v9"}, {"subset": "sum"}
        )
        assert (old, new) == (f"a0 {OLD_COMMIT}", f"b0 {NEW_COMMIT}")
        assert "no dataset 'org/other'" in unknown_name
        assert "no revision 'v9'" in unknown_revision
        assert "Did you mean 'sums'" in unknown_subset

        server.paths.clear()
        cached, recovering, limited, undownloadable = open_datasets(
            {}, {"revision": "recovering"}, {"revision": "limited"}, {"revision": "undownloadable"}
        )
        assert cached == recovering == new
        assert "HTTP 429" in limited
        assert "Cannot download" in undownloadable
        assert not [path for path in server.paths if NEW_COMMIT in path]
    finally:
        server.shutdown()
        server.server_close()
    cached, other_revision, uncached_subset, default_subset = open_datasets(
        {}, {"revision": OLD_COMMIT}, {"subset": "words"}, {"subset": None}
    )
    assert cached == new
    assert f"the cache holds org/quiz at {NEW_COMMIT}" in other_revision
    assert "cannot be reached" in uncached_subset
    assert "default subset" in default_subset
