"""Repositories of packed files, and unfinished work, against a stand-in for the Hub."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from commands import call, save_scripted
from hubs import using_stand_in

import hotcold
from benchmarks.common.stand_in_hub import Fault, in_turn
from hotcold import store
from hotcold.errors import InputError, ModelError, StorageError
from hotcold.formats.packed import PackedFile
from hotcold.formats.unfinished import Unfinished
from hotcold.offline import choose_published
from hotcold.offline.recipe import make_recipe
from hotcold.server import listen
from hotcold.sources import hub_file
from hotcold.sources.published import choices
from hotcold.sources.source import locate

REPO, ORIGINAL = "stranger/model", "owner/model"
CUT = 50_000  # bytes, fewer than any file has


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("published") / "model", "\nHi!<|im_end|>")


@pytest.fixture(scope="module")
def files(original):
    """Their manifests name ORIGINAL as their source, at 3, 5 and 16 bits."""
    with using_stand_in(original.parent) as hub:
        hub.commit(ORIGINAL, original)
        sizes = {"small": {"bits": 3}, "usual": {"bits": 5}, "f16": {"weights": "f16"}}
        return {
            f"{name}.hotcold": hotcold.prepare(
                ORIGINAL, original.parent / f"{name}.hotcold", threads=1, quiet=True, **size
            ).read_bytes()
            for name, size in sizes.items()
        }


@pytest.fixture(autouse=True)
def published(hub, files, monkeypatch):
    monkeypatch.setattr(hub_file, "DOWNLOAD_PAUSES", (0,))
    return hub.commit(REPO, files)


def pull(model=REPO, *arguments, **settings):
    return hotcold.prepare(model, *arguments, threads=1, quiet=True, **settings)


def is_download(request):
    """A header is asked for by its first and last byte, and a download up to the file's end."""
    to_the_end = request.headers.get("range", "-").endswith("-")
    return request.kind == "file" and request.file.endswith(".hotcold") and to_the_end


def downloads(hub):
    return [(r.file, r.asked.start) for r in hub.log if is_download(r)]


def interrupt(hub, *arguments, **settings):
    """Leaves the first CUT bytes of a download."""
    hub.fault = in_turn(Fault(cut_after=CUT), Fault(status=403), when=is_download)
    with pytest.raises(ModelError, match="HTTP 403"):
        pull(*arguments, **settings)
    hub.log.clear()


def flipped(data):
    return data[:-5000] + bytes(byte ^ 1 for byte in data[-5000:-1000]) + data[-1000:]


def left(home):
    return list((home / "models").rglob("*"))


def test_choosing_reads_only_headers(hub, files):
    offered = choices(locate(REPO))
    assert [(file.name, file.size, file.bits) for file in offered] == [
        (name, len(data), bits)
        for (name, data), bits in zip(files.items(), (3, 5, 16), strict=True)
    ]
    assert offered[0].manifest.source == ORIGINAL and not downloads(hub)


@pytest.mark.parametrize(("room", "chosen"), [("f16", "usual"), ("small", "small"), ("", "small")])
def test_the_default_is_the_nearest_to_the_usual_size_that_fits(files, room, chosen, monkeypatch):
    most = len(files.get(f"{room}.hotcold", b""))
    monkeypatch.setattr(choose_published, "fits", lambda config, size, _: size <= most)
    assert pull().read_bytes() == files[f"{chosen}.hotcold"]


def test_a_fetched_model_runs_without_the_network_by_any_spelling(hub, files, home, capsys):
    status, out, err = call(capsys, "run", f"{hub.url}/{REPO}", "-p", "Hi", "--temp", 0)
    assert (status, out) == (0, "Hi!\n") and f"Downloading {REPO}:usual.hotcold" in err
    small = pull(f"https://huggingface.co/{REPO}/resolve/main/small.hotcold?download=true")
    hub.log.clear()
    for model, bits in [(REPO, 3), (f"hf.co/{REPO}:small.hotcold", None), (small.stem, None)]:
        assert hotcold.load(model, bits=bits).path == small
    assert hotcold.load(REPO).path.read_bytes() == files["usual.hotcold"]  # as before
    assert not hub.log
    assert call(capsys, "rm", f"{REPO}:small.hotcold").status == 0 and len(store.paths()) == 1
    assert call(capsys, "rm", f"hf.co/{REPO}").status == 0 and not left(home)


def test_a_file_is_known_by_its_repository_and_never_by_its_claim(hub, files, capsys, monkeypatch):
    hub.commit(REPO, {"a b/model-default-1.hotcold": files["usual.hotcold"]})
    path = pull()
    assert "default" not in str(path.relative_to(store.folder()))
    assert "is neither a path nor a model" in call(capsys, "run", ORIGINAL, "Hi").error()
    assert "not in the cache" in call(capsys, "rm", ORIGINAL).error()
    assert f"made from {ORIGINAL}: give" in call(capsys, "eval", REPO).error()
    with pytest.raises(InputError, match="leave out -o"):
        pull(REPO, store.folder() / "model-default-1.hotcold")

    monkeypatch.setattr(store, "is_outdated", lambda packed: True)
    _, out, err = call(capsys, "list")
    assert out.split()[-2:] == [REPO, "(published)"] and not err
    (listed,) = call(capsys, "list", "--json").json()
    assert [listed[key] for key in ("source", "claimed_source", "improved_by")] == [
        REPO,
        ORIGINAL,
        None,
    ]

    def show_name(catalog, *_):
        (offer,) = catalog.offers
        print(offer.name)
        offer.close()

    monkeypatch.setattr(listen, "listen", show_name)
    assert call(capsys, "serve", f"hf.co/{REPO}", "--port", 0).out == f"{REPO}\n"


@pytest.mark.parametrize(
    ("flags", "unmet"),
    [
        (["--bits", 4], "--bits"),
        (["--weights", "q8"], "--weights"),
        (["--bits", 3, "--effort", "full"], "--effort"),
        (["--calibrate", "--predictors", "a/b"], "--calibrate and --predictors"),
    ],
)
def test_a_setting_that_no_file_meets_is_an_error_that_lists_them(flags, unmet, capsys):
    line = call(capsys, "pull", REPO, *flags).error()
    assert f"no file that matches {unmet}, and no weights" in line
    assert "small.hotcold (3 bits), usual.hotcold (5 bits), f16.hotcold (16 bits)" in line


def test_original_weights_are_prepared_only_if_no_file_will_do(hub, original, files):
    weights = {path.name: path for path in original.iterdir()}
    hub.commit(REPO, weights | files)
    assert store.origin(pull()) == store.origin(pull(weights="f16")) == REPO
    assert not hub.transfers(".safetensors")
    own = PackedFile(pull(weights="q8"))
    assert (own.manifest.source, store.origin(own.path)) == (REPO, None)
    with pytest.raises(InputError, match="matches --bits.* it has small.hotcold"):
        pull(f"{REPO}:small.hotcold", bits=5)


def test_files_that_this_release_cannot_read_are_passed_over(hub, files):
    newer = files["usual.hotcold"].replace(b'"version":"3"', b'"version":"9"')
    wrong = files["usual.hotcold"].replace(b"vocab_size", b"vocab_sise")
    unusable = {"a.hotcold": newer, "b.hotcold": wrong, "c.hotcold": b"<html>"}
    hub.commit(REPO, unusable | {"d.hotcold": files["small.hotcold"]})
    assert pull().read_bytes() == files["small.hotcold"]
    for name, cause in zip(unusable, ("upgrade it", "is damaged.*vocab_sise", "HTML"), strict=True):
        with pytest.raises(ModelError, match=f"{REPO}/{name} .*{cause}"):
            pull(f"{REPO}:{name}")


def test_an_interrupted_download_is_listed_and_goes_on_at_its_revision(hub, files, capsys):
    interrupt(hub)
    (listed,) = call(capsys, "list", "--json").json()
    assert listed["source"] == f"{REPO}:usual.hotcold" and not store.paths()
    assert listed["share"] == pytest.approx(CUT / len(files["usual.hotcold"]), abs=0.01)
    hub.commit(REPO, {"usual.hotcold": files["small.hotcold"]})
    assert pull().read_bytes() == files["usual.hotcold"] and not store.unfinished()
    assert downloads(hub) == [("usual.hotcold", CUT)]
    assert pull().read_bytes() == files["small.hotcold"] and len(store.paths()) == 1


def test_rm_leaves_nothing_of_an_interrupted_download(hub, home, capsys):
    interrupt(hub)
    assert call(capsys, "rm", REPO).status == 0 and not left(home)


def test_work_on_a_revision_that_is_gone_is_given_up(hub, original, capsys):
    newest = hub.commit(ORIGINAL, original)
    Unfinished(store.folder() / "model-q3-1.hotcold", ORIGINAL, "dead" * 10, 0.5).record()
    status, out, err = call(capsys, "pull", ORIGINAL, "--weights", "f16")
    assert status == 0 and "no longer has the revision" in err and not store.unfinished()
    assert PackedFile(Path(out.strip())).manifest.revision == newest


def test_preparing_goes_on_at_the_revision_that_it_began_with(hub, original):
    begun = hub.commit(ORIGINAL, original)
    hub.commit(ORIGINAL, {"README.md": b"Withdrawn"})
    path = store.path_for(ORIGINAL, begun, make_recipe("f16"), default=False)
    Unfinished(path, ORIGINAL, begun, 0.5).record()
    assert PackedFile(pull(f"hf.co/{ORIGINAL}", weights="f16")).manifest.revision == begun


def test_a_file_that_is_already_on_this_machine_is_not_downloaded(hub, files, published, tmp_path):
    snapshot = tmp_path / "hf/hub/models--stranger--model/snapshots" / published
    snapshot.mkdir(parents=True)
    (snapshot / "usual.hotcold").write_bytes(files["usual.hotcold"])
    path = pull()
    written = path.stat().st_mtime_ns
    hub.commit(REPO, files | {"README.md": b"A new commit"})
    assert pull() == path and path.stat().st_mtime_ns == written
    assert pull(REPO, tmp_path / "m.hotcold").read_bytes() == files["usual.hotcold"]
    assert not downloads(hub)


def test_a_renamed_file_replaces_the_old_one_and_is_found_offline(hub, files, published):
    small, old = pull(bits=3), pull()
    hub.commit(REPO, {"v2.hotcold": files["usual.hotcold"]})
    new = pull()
    assert set(store.paths()) == {small, new} and new != old
    hub.down = True
    assert (pull(), pull(bits=3)) == (new, small)
    with pytest.raises(ModelError, match="check the network"):
        pull(bits=2)


def test_an_output_gets_the_file_and_the_cache_nothing(hub, files, tmp_path, home):
    output = tmp_path / "out" / "m.hotcold"
    interrupt(hub, REPO, output)
    assert pull(REPO, output, bits=3).read_bytes() == files["small.hotcold"]
    assert downloads(hub) == [("small.hotcold", 0)]
    assert list(output.parent.iterdir()) == [output] and not left(home)
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not a packed model"):
        pull(REPO, notes)


@pytest.mark.parametrize("bare_listing", [False, True], ids=["by its hash", "by its checksums"])
def test_a_damaged_download_is_fetched_again(hub, files, bare_listing):
    hub.bare_listing, hub.fault = bare_listing, in_turn(Fault(damage=flipped), when=is_download)
    assert pull().read_bytes() == files["usual.hotcold"] and len(downloads(hub)) == 2


def test_a_server_without_ranges_gives_the_whole_file(hub, files):
    hub.ranges = False
    assert pull().read_bytes() == files["usual.hotcold"]


def test_a_file_that_fails_its_checks_is_not_kept(hub, files, home, capsys, monkeypatch):
    hub.commit(REPO, {"m.hotcold": flipped(files["usual.hotcold"])})
    with pytest.raises(ModelError, match=f"^{REPO}/m.hotcold is damaged .*checksum.* is wrong\\)$"):
        pull()
    assert len(downloads(hub)) == 1 and not left(home)  # it has the listed hash

    hub.commit(REPO, files)
    monkeypatch.setattr(PackedFile, "tokenizer_files", lambda self: {})
    with pytest.raises(ModelError, match=f"^{REPO}/usual.hotcold is damaged: it has no tokenizer"):
        pull()
    assert not left(home)


def test_the_disk_is_checked_for_what_is_missing(hub, files, home, monkeypatch):
    free = SimpleNamespace(free=len(files["usual.hotcold"]) - CUT)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda folder: free)
        with pytest.raises(StorageError, match="usual.hotcold needs .* MB free"):
            pull()
    assert not downloads(hub) and not left(home)
    interrupt(hub)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: free)
    assert pull().exists()


@pytest.mark.parametrize("model", [REPO, ORIGINAL])
@pytest.mark.parametrize("options", [{"context": 1000}, {"ram_budget": 0.01}], ids=str)
def test_a_load_that_would_fail_is_refused_before_any_large_byte(hub, original, model, options):
    hub.commit(ORIGINAL, original)
    with pytest.raises(InputError, match="context must be|budget"):
        hotcold.load(model, device="cpu", **options)
    assert not downloads(hub) and not store.paths() and not store.unfinished()
    assert hub.bytes_sent(".safetensors") < (original / "model.safetensors").stat().st_size / 20
