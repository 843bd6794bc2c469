"""Paths that are long, that Windows would read otherwise, or that another system recorded."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import stored_prompts
from commands import call, save_small
from huggingface_hub import constants
from platforms import WINDOWS, posix_only, windows_only
from small_mixtures import small_mixture
from tiny_encoders import save_outline
from windows_rules import windows_rules

import hotcold
from hotcold import store
from hotcold.errors import InputError, ModelError
from hotcold.formats import packed as packed_format
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile, add_to_profile, read_profile
from hotcold.loading.options import LoadOptions
from hotcold.measure.quality import evaluate
from hotcold.server import catalog
from hotcold.sources import encoder
from hotcold.sources.address import hub_address
from hotcold.system.paths import command_line, long_path, user_path

EXTENDED = "\\\\?\\"


@pytest.fixture(autouse=True)
def rules(monkeypatch):
    with windows_rules(monkeypatch):
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("paths") / "model")


@pytest.fixture
def far(tmp_path, monkeypatch):
    """A folder of over 300 characters, with the cache in it. Users give its `str`."""
    folder = long_path(tmp_path).joinpath(*["Modèles de 模型 " + "x" * 60] * 4)
    folder.mkdir(parents=True)
    monkeypatch.setenv("HOTCOLD_HOME", str(folder / "home"))
    yield folder
    shutil.rmtree(long_path(tmp_path), ignore_errors=True)


def prepare(*arguments, **settings):
    return hotcold.prepare(*arguments, weights="f16", threads=1, quiet=True, **settings)


def test_a_long_source_output_text_and_profile(source, far, capsys):
    shutil.copytree(source, far / "源", copy_function=shutil.copyfile)
    (far / "tèxt").write_text("A few neurons are hot, and most are cold. " * 200)
    path = prepare(str(far / "源"), str(far / "nëw" / "模型.hotcold"), text=str(far / "tèxt"))
    packed = PackedFile(Path(str(path)))
    assert (packed.manifest.source, str(path)) == (
        str(far / "源"),
        str(far / "nëw" / "模型.hotcold"),
    )
    counts = np.ones((1, packed.config.ffn_units))
    for _ in range(2):
        add_to_profile(Path(str(far / "profile")), packed, Profile(counts, 1))
    assert read_profile(Path(str(far / "profile")), packed).tokens == 2
    (far / "prompt").write_text("Hi")
    result = call(capsys, "run", path, "-f", far / "prompt", "-n", 2)
    assert result.status == 0, result.err
    assert hotcold.load(path, threads=1, profile=str(far / "profile")).loaded.packed.path == path
    for missing in (far / "absent.hotcold", far / "absent"):
        assert call(capsys, "run", missing, "Hi").error().startswith(f"hotcold: {missing} does not")


def test_a_long_cache(hub, source, far, monkeypatch, capsys):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(far / "hub"))
    hub.commit("owner/aux.model", source)
    path = prepare("owner/aux.model")
    hub.commit("owner/packed", {"a:b.hotcold": path.read_bytes()})
    fetched = prepare("owner/packed:a:b.hotcold")
    listed = call(capsys, "list", "--json").json()
    assert [each["path"] for each in listed] == [str(path), str(fetched)]
    assert str(path).startswith(str(far)) and path.name.startswith("_aux." if WINDOWS else "aux.")
    result = call(capsys, "rm", "owner/aux.model", "owner/packed")
    assert result.status == 0 and EXTENDED not in result.err
    assert list(store.folder().iterdir()) == []


def test_a_long_prompt_cache(tmp_path, far, capsys):
    model = stored_prompts.load(stored_prompts.save("attention", far / "model.hotcold"))
    prompt = stored_prompts.words(0, 300)
    cached = [stored_prompts.ask(stored_prompts.start(model), prompt).cached for _ in range(2)]
    assert cached == [0, 299]
    assert call(capsys, "rm", "--prompts", far / "model.hotcold").status == 0
    assert not stored_prompts.files()


@pytest.mark.parametrize("name", ["llama3:8b", "sha256:0f1e", r"C:\absent", "C:/a/b", r".\a"])
def test_a_name_with_a_colon_or_a_backslash_is_no_repository(name, capsys):
    assert hub_address(name) is None
    assert f"{Path(name)} does not exist" in call(capsys, "run", name, "Hi").error()
    assert f"{name} is not in the cache" in call(capsys, "rm", name).error()


@pytest.mark.parametrize("recorded", ["/home/ann/Tiny", r"C:\Users\ann\Tiny", r"\\nas\ann\Tiny"])
def test_a_source_that_any_system_recorded(tmp_path, monkeypatch, recorded):
    read = packed_format.read_manifest
    monkeypatch.setattr(
        packed_format, "read_manifest", lambda *a: replace(read(*a), source=recorded)
    )
    path = small_mixture().save(tmp_path / "model.hotcold")
    assert store.short_name(recorded) == catalog._source(path) == "Tiny"
    if not recorded.startswith("\\\\"):  # which would be looked for on the network
        with pytest.raises(ModelError, match="see --source.*Tiny does not exist"):
            evaluate(PackedFile(path), LoadOptions(threads=1))


def test_only_a_leading_tilde_is_expanded():
    assert user_path("~/a") == Path.home() / "a" and user_path("./~/a") == Path("~/a")


@posix_only
def test_the_cache_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.delenv("HOTCOLD_HOME")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert store.folder() == Path.home() / ".cache" / "hotcold" / "models"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store.folder() == tmp_path / "hotcold" / "models"


@windows_only
def test_the_cache_is_among_windows_own(monkeypatch):
    monkeypatch.delenv("HOTCOLD_HOME")
    assert store.folder() == Path(os.environ["LOCALAPPDATA"], "hotcold", "Cache", "models")


@windows_only
@pytest.mark.parametrize(
    ("given", "plain", "opened"),
    [
        ("C:/a/../b", r"C:\a\..\b", r"\\?\C:\b"),
        (r"\\?\C:\a", r"C:\a", r"\\?\C:\a"),
        (r"\\nas\share\a", r"\\nas\share\a", r"\\?\UNC\nas\share\a"),
        (r"\\?\UNC\nas\share\a", r"\\nas\share\a", r"\\?\UNC\nas\share\a"),
        (r"C:\a:b", r"C:\a:b", "\\\\?\\C:\\a\uf03ab"),
        (r"C:\nul.a", r"C:\nul.a", r"\\?\C:\nul.a"),
        ("NUL", "NUL", r"\\.\NUL"),
    ],
)
def test_the_two_forms_of_a_path(given, plain, opened):
    assert (str(long_path(given)), os.fspath(long_path(given))) == (plain, opened)


def test_a_relative_home_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOTCOLD_HOME", "owner/aux.home")
    assert not long_path("owner/aux.home").is_absolute()
    assert store.folder() == tmp_path / "owner" / "aux.home" / "models"


@windows_only
@pytest.mark.parametrize("name", ["model:q4.hotcold", "con.hotcold", "a./b.hotcold", "what?"])
def test_an_output_that_windows_forbids(source, tmp_path, name):
    with pytest.raises(InputError, match="Windows does not allow the name"):
        prepare(source, f"{tmp_path}/{name}")
    assert list(tmp_path.iterdir()) == []


@windows_only
def test_a_repository_in_other_capitals_is_found_offline(tiny_packed):
    (path := store.published_path("Owner/Model", "a.hotcold")).parent.mkdir(parents=True)
    shutil.copy(tiny_packed, path)
    assert [packed.path for packed in store.find_published("owner/model")] == [path]


@windows_only
def test_the_hubs_names_stay_within_our_folder(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "_require_library", lambda name: None)
    save_outline(folder := tmp_path / "encoder")
    usual = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
    odd = ["Q:out.json", "a\\b.json", "config.json:stream.json", "CON.json", "nul .txt"]
    hub.commit("owner/encoder", usual | dict.fromkeys(odd, b"{}"))
    _, copy = encoder.encoder_folder("owner/encoder")
    assert {p.relative_to(copy).as_posix() for p in copy.rglob("*") if p.is_file()} == set(usual)


@windows_only
def test_a_suggested_command_suits_cmd_and_powershell():
    words = ["hotcold", "prepare", r"C:\my models\a", r"C:\b", "owner/name@v1:Q4_K_M"]
    assert command_line(words) == r'hotcold prepare "C:\my models\a" C:\b owner/name@v1:Q4_K_M'
