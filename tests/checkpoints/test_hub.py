"""`hf://` addresses, with the real client and a hub on this machine."""

import gzip
import hashlib
import http.server
import io
import json
import re
from urllib.parse import unquote, urlsplit

import huggingface_hub.file_download
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants, file_download, hf_api
from torch import nn

from tests.launching import serving
from workbench import Workbench, WorkbenchError, apply_to_checkpoint, open_checkpoint
from workbench.saving.streaming import side_files


def weights(value, name="w"):
    return safetensors.torch.save({name: torch.full((2,), float(value))})


def pickled(value):
    torch.save({"w": torch.full((2,), float(value))}, stream := io.BytesIO())
    return stream.getvalue()


def commit_of(key):
    return hashlib.sha1(repr(key).encode()).hexdigest()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if path == "/gzipped":
            return self.answer(200, gzip.compress(weights(1)), {"Content-Encoding": "gzip"})
        repo, verb, revision, name = re.fullmatch(
            r"(?:/api(?:/models)?)?/(.+?)/(tree|resolve)/([^/]+)/?(.*)", path
        ).groups()
        keys = [key for key in self.server.repos if key[0] == repo and unquote(revision) in (key[1], commit_of(key))]
        if not keys:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        files, headers = self.server.repos[keys[0]], {"X-Repo-Commit": commit_of(keys[0])}
        if verb == "tree":
            listing = [{"type": "file", "path": name, "size": len(body), "oid": "0"} for name, body in files.items()]
            return self.answer(200, json.dumps(listing).encode())
        if (body := files.get(unquote(name))) is None:
            return self.answer(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        sent = body[:-1] + b"!" if self.server.damages else body
        return self.answer(200, sent, headers | {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'})

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with serving(Hub) as started:
        yield started


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """Serves `hub.repos[repo, revision] = {name: bytes}`. `hub.disconnect()` switches the client to offline mode."""
    server.repos, server.damages = {}, False
    server.disconnect = lambda: (monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True), close_session())
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    template = "HUGGINGFACE_CO_URL_TEMPLATE"  # of which older clients keep a copy
    monkeypatch.setattr(huggingface_hub.file_download, template, settings[template], raising=False)
    assert huggingface_hub.hf_hub_url("o/r", "file").startswith(server.url)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    close_session = (
        getattr(huggingface_hub, "close_session", None) or huggingface_hub.utils.reset_sessions
    )  # before 1.0
    close_session()  # it holds the proxy settings
    yield server
    close_session()


def value_at(address, **options):
    return open_checkpoint(address, **options)["w"][0]


def test_addresses_name_a_type_a_revision_a_folder_and_a_file(hub):
    for number, key in enumerate([("o/r", "v1"), ("o/r", "refs/pr/1"), ("o/r", "a/b"), ("datasets/o/r", "main")]):
        hub.repos[key] = {"unet/diffusion_pytorch_model.safetensors": weights(number), "x.pt": pickled(10 + number)}
    expected = {"o/r@v1/unet": 0, "models/o/r/unet@v1": 0, "o/r@refs/pr/1/unet/": 1, "o/r/x.pt@refs/pr/1": 11}
    expected |= {"o/r@a%2Fb/x.pt": 12, "o/r/unet@a/b": 2, "datasets/o/r/x.pt": 13, "o/r@v1": 10}
    assert {address: value_at(f"hf://{address}") for address in expected} == expected
    with pytest.raises(WorkbenchError, match=r"does not exist\. Did you mean 'x\.pt'"):
        open_checkpoint("hf://o/r@v1/y.pt")
    with pytest.raises(WorkbenchError, match="hf auth login"):
        open_checkpoint("hf://o/absent")


def variant(name, value):
    shards = {f"model.{name}-0000{n + 1}-of-00002.safetensors": weights(value, key) for n, key in enumerate("wv")}
    index = json.dumps({"weight_map": dict(zip("wv", shards, strict=True))}).encode()
    return shards | {f"model.safetensors.index.{name}.json": index}


@pytest.mark.parametrize(
    "files",
    [
        variant("fp16", 1),
        variant("fp16", 2) | {"pytorch_model.bin": pickled(1)},
        {"model.fp16.safetensors": weights(1), "pytorch_model.fp16.bin": pickled(2)},
        {"adapter_model.bin": pickled(1), "training_args.bin": pickled(2)},
        {"best.pth": pickled(1), "optimizer.pt": pickled(2)},
    ],
)
def test_a_repository_and_a_folder_open_by_the_same_file(hub, tmp_path, files):
    hub.repos["o/r", "main"] = files
    for name, body in files.items():
        (tmp_path / name).write_bytes(body)
    assert value_at("hf://o/r") == value_at(tmp_path) == 1
    hub.disconnect()
    assert value_at("hf://o/r") == 1


def test_one_of_two_variants_must_be_named(hub):
    hub.repos["o/r", "main"] = variant("fp16", 1) | variant("bf16", 2)
    with pytest.raises(WorkbenchError, match=r"several checkpoints: 'model\.safetensors\.index\.bf16\.json' and"):
        open_checkpoint("hf://o/r")
    assert value_at("hf://o/r/model.safetensors.index.bf16.json") == 2


@pytest.mark.parametrize("has_symlinks", [True, False])
def test_a_damaged_download_is_refused_and_not_kept(hub, monkeypatch, has_symlinks):
    monkeypatch.setattr(file_download, "are_symlinks_supported", lambda *_, **__: has_symlinks)
    hub.repos["o/r", "main"], hub.damages = {"model.safetensors": weights(1)}, True
    for _ in range(2):
        with pytest.raises(WorkbenchError, match="was expected"):
            open_checkpoint("hf://o/r")
    hub.damages = False
    assert open_checkpoint("hf://o/r")["w"].tolist() == [1, 1]


@pytest.mark.parametrize("was_listed", [True, False])
def test_offline_another_cached_file_never_stands_in(hub, was_listed):
    hub.repos["o/r", "main"] = {"model.safetensors": weights(1), "ema.safetensors": weights(2)}
    checkpoint = open_checkpoint("hf://o/r/ema.safetensors")
    if was_listed:
        checkpoint._hub.names()
    hub.disconnect()
    assert value_at("hf://o/r/ema.safetensors") == 2
    for address in "hf://o/r", "hf://o/r/model.safetensors":
        with pytest.raises(WorkbenchError, match="Cannot reach the hub"):
            open_checkpoint(address)


def test_offline_a_model_that_another_library_cached_opens(hub):
    hub.repos["o/r", "main"] = {"pytorch_model.bin": pickled(1)}
    huggingface_hub.hf_hub_download("o/r", "pytorch_model.bin")
    hub.disconnect()
    assert value_at("hf://o/r") == 1


def test_the_config_that_settles_a_block_size_is_fetched(hub):
    saved = {"weight": torch.ones(24, 24).to(torch.float8_e4m3fn), "weight_scale_inv": torch.eye(2)}
    config = json.dumps({"quantization_config": {"weight_block_size": [16, 16]}}).encode()
    hub.repos["o/r", "main"] = {"model.safetensors": safetensors.torch.save(saved), "config.json": config}
    assert open_checkpoint("hf://o/r").table().loc["weight", "zeros"] == 2 * 16 * 8


def test_a_url_that_arrives_gzipped_is_unpacked(hub, tmp_path):
    assert value_at(f"{hub.url}/gzipped", cache_dir=tmp_path, sha256=hashlib.sha256(weights(1)).hexdigest()) == 1


@pytest.mark.parametrize(("folder", "file"), [("", ""), ("text/", ""), ("", "model.safetensors")])
def test_an_edited_copy_gets_every_side_file_and_no_other_weights(hub, tmp_path, folder, file):
    model = nn.Sequential(nn.Linear(4, 4))
    sides = {"config.json": b"{}", "tokenizer.model": b"x", "merges.txt": b"y"}
    sides |= {"modules.json": b'[{"path": "1_Pooling"}]', "1_Pooling/config.json": b"{}"}
    files = sides | variant("fp16", 1) | {"model.safetensors": safetensors.torch.save(model.state_dict())}
    hub.repos["o/r", "v1"] = {folder + name: body for name, body in files.items()}
    wb = Workbench(model)
    wb.prune(amount=0.5)
    source = open_checkpoint(f"hf://o/r@v1/{folder}{file}", cache_dir=tmp_path / "own")
    apply_to_checkpoint(wb.recipe, source, tmp_path / "out", progress=False)
    assert all((tmp_path / "out" / name).is_file() for name in sides)
    assert not list(tmp_path.rglob("*fp16*"))


def test_offline_side_files_that_are_not_cached_are_named(hub):
    hub.repos["o/r", "main"] = {"weights.safetensors": weights(1), "config.json": b"{}", "vocab.txt": b"x"}
    open_checkpoint("hf://o/r")
    hub.disconnect()
    assert "'vocab.txt'" in side_files.fetch_from_hub(open_checkpoint("hf://o/r"))[0]
