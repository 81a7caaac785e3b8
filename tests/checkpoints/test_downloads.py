import hashlib
import json

import huggingface_hub
import pytest
import safetensors.torch
import torch

from workbench import WorkbenchError, open_checkpoint
from workbench.base.progress import reporting_to

CONTENT = safetensors.torch.save({"w": torch.arange(1000.0)})
HASH = hashlib.sha256(CONTENT).hexdigest()


def cached(site):
    return [path.name for path in site.cache.rglob("*") if path.is_file()]


def test_a_url_is_downloaded_once_with_progress(site):
    (site.folder / "w.bin").write_bytes(CONTENT)
    told = []
    with reporting_to(lambda share, text: told.append((share, text.partition(":")[0]))):
        for _ in range(2):
            assert open_checkpoint(f"{site.url}/w.bin", sha256=HASH)["w"][7] == 7
    assert (site.requests, told) == (["/w.bin"], [(1, "w.bin")])


def test_the_end_of_a_uuid_is_not_a_hash(site):
    name = "run-123e4567-e89b-12d3-a456-426614174a00.safetensors"
    (site.folder / name).write_bytes(CONTENT)
    assert list(open_checkpoint(f"{site.url}/{name}")) == ["w"]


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
    with pytest.raises(WorkbenchError, match="not one file"):
        open_checkpoint(dict(opened), sha256=HASH)
