import functools
import hashlib
import json

import huggingface_hub
import pytest
import safetensors.torch
import torch
import tqdm.auto
from huggingface_hub.errors import EntryNotFoundError

from workbench import WorkbenchError, open_checkpoint

CONTENT = safetensors.torch.save({"w": torch.arange(1000.0)})
HASH = hashlib.sha256(CONTENT).hexdigest()


def cached(site):
    return [path.name for path in site.cache.rglob("*") if path.is_file()]


def test_a_url_is_downloaded_once_with_progress(site, capsys, monkeypatch):
    monkeypatch.setattr(tqdm.auto, "tqdm", functools.partial(tqdm.std.tqdm, disable=False))
    (site.folder / "w.bin").write_bytes(CONTENT)
    for _ in range(2):
        assert open_checkpoint(f"{site.url}/w.bin", sha256=HASH)["w"][7] == 7
    assert site.requests == ["/w.bin"]
    assert "w.bin:" in capsys.readouterr().err


def test_urls_that_end_alike_do_not_share_a_cached_file(site):
    for value in (1, 2):
        (site.folder / str(value)).mkdir()
        torch.save({"w": torch.tensor(value)}, site.folder / f"{value}/model.pth")
    assert [open_checkpoint(f"{site.url}/{value}/model.pth")["w"] for value in (1, 2)] == [1, 2]


def test_a_failed_download_leaves_nothing_and_can_be_tried_again(site):
    for name in ("w.bin", "w-0123abcd.bin", f"w-{HASH[:10]}.bin"):
        (site.folder / name).write_bytes(CONTENT)
    (site.folder / "page.bin").write_text("<html>Please log in</html>")
    for name, options, message in [
        ("absent.bin?token=secret", {}, r"absent\.bin': HTTPError: HTTP Error 404"),
        ("w.bin", {"sha256": "0" * 64}, f"hash {HASH}"),
        ("w-0123abcd.bin", {}, "0123abcd was expected"),
        ("page.bin", {}, r"http://.*page\.bin' is an HTML page"),
    ]:
        with pytest.raises(WorkbenchError, match=message):
            open_checkpoint(f"{site.url}/{name}", **options)
    site.cuts_off = True
    with pytest.raises(WorkbenchError, match="stopped at"):
        open_checkpoint(f"{site.url}/w.bin")
    assert cached(site) == []
    site.cuts_off = False
    assert list(open_checkpoint(f"{site.url}/w-{HASH[:10]}.bin")) == ["w"]


def test_a_cached_file_that_no_longer_has_its_hash_is_fetched_again(site):
    (site.folder / "w.bin").write_bytes(CONTENT)
    open_checkpoint(f"{site.url}/w.bin").files[0].write_bytes(CONTENT[:-1] + b"\0")
    assert open_checkpoint(f"{site.url}/w.bin", sha256=HASH)["w"][-1] == 999


def test_the_url_of_an_index_brings_its_shards_and_none_from_outside(site):
    (site.folder / "part.bin").write_bytes(CONTENT)
    for name, shard in ("good", "part.bin"), ("bad", "../part.bin"):
        (site.folder / f"{name}.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    assert open_checkpoint(f"{site.url}/good.json")["w"][3] == 3
    with pytest.raises(WorkbenchError, match="leaves its folder"):
        open_checkpoint(f"{site.url}/bad.json")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the hub's client, with its cache layout: a snapshot of links to blobs named by hash."""
    files, calls = {}, []

    def download(repo, name, revision, cache_dir):
        calls.append((repo, name, revision))
        if name not in files:
            raise EntryNotFoundError(name)
        blob, link = tmp_path / "blobs" / files[name][1], tmp_path / "snapshot" / name
        for path in blob, link:
            path.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(files[name][0])
        link.unlink(missing_ok=True)
        link.symlink_to(blob)
        return link

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: list(files))
    return files, calls


def test_hub_addresses_pick_a_folder_a_revision_and_all_shards(hub):
    files, calls = hub
    files["unet/model.safetensors.index.json"] = json.dumps({"weight_map": {"w": "a.safetensors"}}).encode(), "small"
    files["unet/a.safetensors"] = CONTENT, HASH
    assert list(open_checkpoint("hf://org/name/unet@refs/pr/1")) == ["w"]
    assert calls[-1] == ("org/name", "unet/a.safetensors", "refs/pr/1")
    for revision in ("v2", "refs/pr/1"):
        assert list(open_checkpoint(f"hf://org/name@{revision}/unet/a.safetensors")) == ["w"]
        assert calls[-1] == ("org/name", "unet/a.safetensors", revision)
    with pytest.raises(WorkbenchError, match=r"'hf://org/name/vae' does not exist"):
        open_checkpoint("hf://org/name/vae")


def test_a_hub_file_that_does_not_match_its_hash_is_deleted(hub, tmp_path):
    hub[0]["model.safetensors"] = CONTENT[:-1] + b"\0", HASH
    with pytest.raises(WorkbenchError, match="was expected"):
        open_checkpoint("hf://org/name")
    assert not list((tmp_path / "blobs").iterdir())


@pytest.mark.hub
def test_resnet18_from_the_hub_is_what_safetensors_reads():
    expected = safetensors.torch.load_file(
        huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    )
    for address in ("hf://timm/resnet18.a1_in1k", "hf://timm/resnet18.a1_in1k/model.safetensors@main"):
        torch.testing.assert_close(dict(open_checkpoint(address)), expected, rtol=0, atol=0)


def test_a_hash_is_never_ignored_in_silence(tmp_path):
    (path := tmp_path / "w.bin").write_bytes(CONTENT)
    opened = open_checkpoint(path)
    assert open_checkpoint(opened, sha256=HASH) is opened
    with pytest.raises(WorkbenchError, match=HASH):
        open_checkpoint(opened, sha256="0" * 64)
    with pytest.warns(UserWarning, match="not checked"):
        open_checkpoint(dict(opened), sha256=HASH)
