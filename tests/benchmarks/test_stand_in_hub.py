"""The stand-in answers huggingface_hub as the Hub does, and its switches do what they say."""

import hashlib
import subprocess
import sys
from pathlib import Path

import huggingface_hub as library
import pytest
from huggingface_hub import errors

from benchmarks.common.stand_in_hub import Fault, in_turn

REPO, WEIGHTS = "owner/model", bytes(range(256)) * 1000
FILES = {"config.json": b"hello\n", "a b/model.safetensors": WEIGHTS}


def get(span):
    url = library.hf_hub_url(REPO, "a b/model.safetensors")
    return library.get_session().get(url, headers={"Range": f"bytes={span}"})


def test_listings_and_downloads_follow_branches_tags_and_commits(hub, tmp_path):
    first = hub.commit(REPO, FILES, "refs/pr/1")
    second = hub.commit(REPO, {"config.json": b"{}"})
    hub.repos[REPO].gguf = {"architecture": "llama"}
    info = library.model_info(REPO, revision="refs/pr/1", files_metadata=True)
    config, weights = info.siblings
    assert (info.sha, info.gguf) == (first, {"architecture": "llama"})
    assert config.blob_id == "ce013625030ba8dba906f756967f9e9ca394464a"  # git hash-object
    assert weights.lfs.sha256 == hashlib.sha256(WEIGHTS).hexdigest()
    path = Path(library.hf_hub_download(REPO, weights.rfilename, revision=first))
    assert path.read_bytes() == WEIGHTS and path.is_relative_to(tmp_path)
    assert hub.bytes_sent() == len(WEIGHTS)
    hub.bare_listing = True
    info = library.model_info(REPO, files_metadata=True)
    assert (info.sha, info.siblings[0].size) == (second, None)


def test_a_subprocess_reaches_it_too(hub, tmp_path):
    commit = hub.commit(REPO, FILES)
    program = f"import huggingface_hub as h; h.hf_hub_download({REPO!r}, 'config.json')"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert (tmp_path / "hf/hub/models--owner--model/snapshots" / commit / "config.json").exists()


def test_refusals_have_the_hubs_codes(hub):
    hub.commit(REPO, FILES)
    with pytest.raises(errors.RepositoryNotFoundError):
        library.model_info("owner/other")
    with pytest.raises(errors.RevisionNotFoundError):
        library.model_info(REPO, revision="v9")
    with pytest.raises(errors.EntryNotFoundError):
        library.hf_hub_download(REPO, "absent")
    hub.repos[REPO].gated = True
    with pytest.raises(errors.GatedRepoError):
        library.hf_hub_download(REPO, "config.json")
    assert library.hf_hub_download(REPO, "config.json", token=hub.token)


def test_ranges_and_faults_are_served_and_logged(hub):
    hub.commit(REPO, FILES)
    hub.fault = in_turn(
        None,
        Fault(status=429, headers={"Retry-After": "7"}),
        Fault(damage=bytes.upper, headers={"Content-Range": "bytes 0-2/9"}),
        Fault(cut_after=4),
    )
    assert get("97-99").content == b"abc"
    assert get("97-99").headers["Retry-After"] == "7"
    wrong = get("97-99")
    assert (wrong.content, wrong.headers["Content-Range"]) == (b"ABC", "bytes 0-2/9")
    with pytest.raises(Exception, match="received 4 bytes"):
        get("10-")
    assert get(f"{len(WEIGHTS)}-").status_code == 416
    hub.ranges = False
    assert get("97-99").content == WEIGHTS
    sent = [range(97, 100), range(0), range(97, 100), range(10, 14), range(0), range(len(WEIGHTS))]
    assert [request.sent for request in hub.transfers()] == sent
