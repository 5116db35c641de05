import json
import time

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from nano_accel import ConfigError, accelerate, sparse
from nano_accel.config.reader import read

SETTINGS = {"sparsity": 0.9, "update": {"freq": 100}, "names": ["é"]}
TEXTS = {
    "a.yaml": "# a comment\nsparsity: 0.9\nupdate:\n  freq: 100\nnames: [é]\n",
    "a.json": json.dumps(SETTINGS, indent=2, ensure_ascii=False),
    "tabs.JSON": json.dumps(SETTINGS, indent="\t"),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_change_nothing(saved, name, encoding, newline):
    assert read(saved(TEXTS[name].replace("\n", newline).encode(encoding), name)).value == SETTINGS


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("-.01", -0.01),
        ("2:4", "2:4"),
        ("010", 10),
        ("10_000", 10000),
        ("None", None),
        ("'None'", "None"),
        ("'a\xa0b'", "a\xa0b"),
        ("2026-13-45", "2026-13-45"),
        ("{<<: {a: 1, b: 2}, a: 3}", {"a": 3, "b": 2}),
    ],
)
def test_yaml_values_are_read_as_people_mean_them(saved, text, value):
    assert read(saved(f"key: {text}")).value == {"key": value}


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("a: 1\na: 2", "a.yaml", "line 2: 'a' is given twice"),
        ('{"a": 1, "a": 2}', "a.json", "'a' is given twice"),
        ('{\n"a": 1 "b"}', "a.json", "line 2: not valid JSON"),
        ('{"a": [1,\n]}', "a.json", "(Remove the|trailing) comma"),
        ('// note\n{"a": 1}', "a.json", "JSON has no comments"),
        ('```json\n{"a": 1}\n```', "a.json", "Remove the ```"),
        ("```yaml\na: 1\n```", "a.yaml", "Remove the ```"),
        ("a: *.weight", "a.yaml", "Put quotes around"),
        ("a:\n\tb: 1", "a.yaml", "Use spaces"),
        ("a: &x [*x]", "a.yaml", "recursive"),
        ("a: !!bool maybe", "a.yaml", "not valid YAML"),
        ("a: 1\n---\na: 2", "a.yaml", "a single document"),
        ("# nothing", "a.yaml", "no settings"),
        ("", "a.json", "no settings"),
        ("[" * 1000, "a.yaml", "nested too deeply"),
        (b"a: 1\nb: \xe9", "a.yaml", "line 2: this is not UTF-8"),
        (b'{\n"b": "\xe9"}', "a.json", "line 2: this is not UTF-8"),
        ("a: 1".encode("utf-16-be"), "a.yaml", "save the file as UTF-8"),
        ("a:\n\xa0\xa0b: 1", "a.yaml", "line 2: .* no-break space"),
        ("a:\xa01\nb: 2", "a.yml", "line 1: .* no-break space"),
        ('{\n\xa0"a": 1}', "a.json", "line 2: .* no-break space"),
        ('{"a": 1}', "a.txt", "End it in .yaml, .yml or .json"),
        ('{\n\t"a": 1}', "a.yaml", "Use spaces"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(saved, content, name, cause):
    with pytest.raises(ConfigError, match=f"(?s){name}: .*{cause}"):
        read(saved(content, name))


def test_the_extension_alone_gives_the_format(saved):
    assert read(saved('{"a": 010}  # a comment', "a.yaml")).value == {"a": 10}
    assert read(saved('{"a": "b\xa0c"}', "a.json")).value == {"a": "b\xa0c"}


def aliases(first, later, levels, width):
    """Each line holds `width` aliases of the line before it."""
    lines = (later % ", ".join([f"*a{level}"] * width) for level in range(levels))
    return "".join(f"a{level}: &a{level} {line}\n" for level, line in enumerate([first, *lines]))


PAST_THE_LIMITS = {
    "lists.json": ("[" * 300 + "]" * 300, "32 levels"),
    "more lists.json": ("[" * 100_000, "32 levels"),
    "lists.yaml": ("[" * 300 + "]" * 300, "32 levels"),
    "block lists.yaml": ("- " * 30_000, "32 levels"),
    "chain.yaml": (aliases("[1]", "[%s]", 500, 1), "32 levels"),
    "aliases.yaml": (aliases("[1]", "[%s]", 10, 9), "aliases expand to over 256 KiB"),
    "merge keys.yaml": (aliases("{k: 1}", "{<<: [%s]}", 10, 9), "aliases expand"),
    "long text.yaml": (aliases("1" * 30_000 + "x", "[%s]", 1, 100), "aliases expand"),
    "values.yaml": ("[" + "1," * 30_000 + "]", "8,000 keys and values"),
    "large.yaml": ("a: 1\n" + "#" * 2**16, "64 KiB"),
    "large.json": ("[1]" + " " * 2**20, "1 MiB"),
    "twice.json": ("{" + "".join(f'"{n}":1,' for n in range(80_000)) + '"7":2}', "'7' is given"),
}


@pytest.mark.parametrize("name", PAST_THE_LIMITS)
def test_a_file_past_a_limit_is_refused_quickly(saved, name):
    text, cause = PAST_THE_LIMITS[name]
    path, start = saved(text, name), time.thread_time()
    with pytest.raises(ConfigError, match=f"(?s){name}: .*{cause}"):
        read(path)
    assert time.thread_time() - start < 3


@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
def test_the_deepest_nesting_is_32_levels(saved, name):
    assert read(saved("[" * 32 + "1" + "]" * 32, name)).value
    with pytest.raises(ConfigError, match="32 levels"):
        read(saved("[" * 33 + "]" * 33, name))


def test_a_list_that_holds_itself_is_refused_without_a_file_too():
    endless = []
    endless += [endless, endless]
    for configure in (sparse.configure, sparse.Group, lambda value: accelerate(sparsity=value)):
        with pytest.raises(ConfigError, match="32 levels"):
            configure(endless)


def test_an_entry_for_each_layer_of_a_large_model_fits(saved):
    first = "- &all {algorithm: rigl, sparsity: 0.5, update: {freq: 100, stop: 5000}}\n"
    entry = (
        "- <<: *all\n  param_filter: model.layers.%d.self_attn.q_proj.weight\n  sparsity: 0.75\n"
    )
    entries = read(saved(first + "".join(entry % n for n in range(700)))).value
    assert [each["algorithm"] for each in entries] == ["rigl"] * 701


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "missing.yaml"):
        with pytest.raises(ConfigError, match="can't read it"):
            read(path)


def test_yaml_runs_no_code(saved, tmp_path):
    with pytest.raises(ConfigError, match="line 1"):
        read(saved(f"a: !!python/object/apply:os.mkdir ['{tmp_path}/made']"))
    assert not (tmp_path / "made").exists()


def test_the_yaml_library_is_left_as_it_was(saved):
    read(saved("a: 1"))
    assert yaml.safe_load("[2:4, 010]") == [124, 8]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text("ab01:,.-*&!%#[]{}\"' \t\n\0?<", max_size=16))
def test_any_text_is_read_or_refused(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(text)
    try:
        assert read(path).value is not None
    except ConfigError as error:
        assert str(error).startswith(str(path))
