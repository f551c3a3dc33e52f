"""The manual names everything that is public, and its links lead somewhere. tests/cli checks the command's flags."""

import inspect
import re
import runpy

import pytest
from omegaconf import OmegaConf
from support.common import REPOSITORY, page_text

import lightning_lazydata
from lightning_lazydata import config, sources, storage
from lightning_lazydata.accept import Check
from lightning_lazydata.sources.registry import SOURCES

PAGES = sorted(str(page.relative_to(REPOSITORY)) for page in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])
API = runpy.run_path(str(REPOSITORY / "docs/make_api.py"))


def prose(page):
    return re.sub(r"```.*?```", "", page_text(page), flags=re.DOTALL)


def section(page, name):
    """The text under the heading that has this name."""
    (text,) = [part for part in page_text(page).split("\n## ") if re.search(rf"\b{name}\b", part.partition("\n")[0])]
    return text


def missing(words, text):
    return [word for word in words if not re.search(rf"`{word}[`(=]", text)]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = (REPOSITORY / page).parent / target if target else REPOSITORY / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"({page})" not in prose("README.md")] == ["README.md"]


def test_the_files_that_the_design_names_exist():
    files = re.findall(r"`(\w[\w/]*(?:\.py|/))`", prose("docs/design.md") + prose("CONTRIBUTING.md"))
    assert files
    assert [
        name for name in files if not any((REPOSITORY / top / name).exists() for top in ("", "lightning_lazydata"))
    ] == []


def test_contributing_has_every_make_target():
    targets = re.search(r"^\.PHONY: (.*)", page_text("Makefile"), re.MULTILINE)[1].split()
    assert missing(targets, page_text("CONTRIBUTING.md")) == []


def test_the_api_page_is_made_from_todays_docstrings():
    assert page_text("docs/api.md") == API["page"](), "Run `python docs/make_api.py`."


@pytest.mark.parametrize("name", lightning_lazydata.__all__)
def test_the_api_page_has_every_argument_and_public_member(name):
    cls, text = getattr(lightning_lazydata, name), section("docs/api.md", name)
    arguments = () if issubclass(cls, BaseException) else inspect.signature(cls).parameters
    assert [
        word for word in arguments if not re.search(rf"^- `{word}`|^`{name}\(.*\b{word}\b", text, re.MULTILINE)
    ] == []
    assert missing(API["members"](cls), text) == []


def test_the_manual_names_the_classes_for_extending():
    names = {*sources.__all__, *storage.__all__} - {cls.__name__ for cls in SOURCES.values()}
    assert missing(sorted(names), page_text("docs/extending.md")) == []


@pytest.mark.parametrize("name", SOURCES)
def test_each_option_of_a_source_is_in_its_section_or_among_the_shared_ones(name):
    page = "docs/source-reference.md"
    own = section(page, "Boxes" if f"\n### `{name}`" in page_text(page) else name)
    options = {
        *inspect.signature(SOURCES[name]).parameters,
        *OmegaConf.load(REPOSITORY / f"conf/data/source/{name}.yaml"),
    }
    assert missing(sorted(options - {"name"}), own + section(page, "Shared")) == []


@pytest.mark.parametrize(("group", "page"), [("storage", "docs/cache.md"), ("pipeline", "docs/pipelines.md")])
def test_every_choice_of_a_group_is_named_with_its_keys(group, page):
    for file in (REPOSITORY / "conf/data" / group).glob("*.yaml"):
        assert missing({file.stem, *OmegaConf.load(file)} - {"name", "defaults"}, page_text(page)) == [], file.name


def test_every_key_of_split_has_its_default():
    rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", page_text("docs/splits.md"), re.MULTILINE)
    assert {name: OmegaConf.create(f"value: {text}").value for name, text in rows} == config.DEFAULTS["split"]


def test_every_check_is_listed():
    assert missing(Check, section("docs/troubleshooting.md", "Checks")) == []


def test_every_extra_and_environment_variable_is_named():
    extras = re.findall(
        r"^(\w+) = \[", page_text("pyproject.toml").split("optional-dependencies]")[1].split("\n[")[0], re.M
    )
    assert missing(extras, page_text("docs/install.md")) == []
    code = "".join(file.read_text(encoding="utf-8") for file in (REPOSITORY / "lightning_lazydata").rglob("*.py"))
    manual = "".join(map(page_text, PAGES))
    assert [name for name in set(re.findall(r'"(LAZYDATA_\w+)"', code)) if name not in manual] == []
