import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Struct

from clew.service.common.yaml.loader import Document, load_yaml
from clew.service.wire.errors import InvalidError
from clew.service.wire.requests import ApplicationSpec, NodeSpec

JOB = """\
id: sweep
requests:
  - resources: &small {cpu: 1}
    count: 2
  - resources:
      <<: *small
      gpu: 0.5
    env: {A: b}
"""
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


class Wait(Struct, tag="wait", tag_field="do"):
    seconds: float


class Check(Struct, tag="check", tag_field="do"):
    name: str
    expect: Document


def get_error_detail(text, annotation=object, **options):
    with pytest.raises(InvalidError) as caught:
        load_yaml(text, "f.yaml", **options).convert_to(annotation)
    return caught.value.detail


@pytest.mark.parametrize(
    "scalar", ["no", "on", "true", "010", "1:30", "2026-01-02", "1.10", "1e3", "7"]
)
def test_a_bare_scalar_is_text_where_text_is_expected(scalar):
    node = load_yaml(f"id: {scalar}\ncapacity: {{}}\nlabels:\n  {scalar}: {scalar}").convert_to(
        NodeSpec
    )
    assert (node.id, node.labels) == (scalar, {scalar: scalar})


def test_booleans_and_numbers_are_parsed_where_they_are_expected():
    spec = load_yaml("force: yes\nkeep_open: off\npriority: 010\nlease: 90\ntags:").convert_to(
        ApplicationSpec
    )
    assert spec == ApplicationSpec(force=True, priority=10, lease=90)


def test_quoted_numbers_and_booleans_are_parsed_where_text_is_not_allowed():
    spec = load_yaml("{force: 'true', priority: '3', name: 'null'}").convert_to(ApplicationSpec)
    assert spec == ApplicationSpec(force=True, priority=3, name="null")


def test_untyped_values_follow_json():
    value = load_yaml("[no, 010, 1:30, 2026-01-02, true, 7, 1e3, ~, '7', !!str 7]").value
    assert value == ["no", "010", "1:30", "2026-01-02", True, 7, 1000.0, None, "7", "7"]


def test_explicit_keys_override_merged_keys_and_earlier_merges_override_later():
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}"
    assert load_yaml(text).value["c"] == {"x": 3, "y": 1, "z": 2}


def test_a_child_has_its_own_line_or_if_missing_that_of_its_parent():
    document = load_yaml(JOB)
    assert document.get_child("requests", 1, "resources", "gpu").line == 7
    assert document.get_child("requests", 1, "absent", 3).line == 5


def test_a_document_field_in_a_tagged_union_defers_conversion():
    text = "- {do: wait, seconds: 2}\n- do: check\n  name: 12\n  expect:\n    a: 1"
    wait, check = load_yaml(text).convert_to(list[Wait | Check])
    assert (wait, check.name) == (Wait(2), "12")
    assert check.expect.get_child("a").format_message("wrong") == "line 5: [1].expect.a: wrong"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("count: 2", "count: many", "line 4: requests[0].count: expected a whole number, got text"),
        ("id: sweep", "id: a b", "line 1: id: expected 1 to 253 letters, digits and"),
        ("count: 2", "count: 0", "line 4: requests[0].count: expected a whole number >= 1"),
        ("count: 2", "coutn: 2", "line 4: requests[0].coutn: unknown field (did you mean count?)"),
        ("gpu: 0.5", "gpu: [1]", "line 7: requests[1].resources.gpu: expected a number or text"),
        ("{A: b}", "{A=: b}", "line 8: requests[1].env.A=: bad key"),
        ("- resources: &", "- env: &", "line 3: requests[0]: missing field `resources`"),
        ("count: 2", "resources: {}", "line 4: duplicate key 'resources' (first on line 3)"),
        ("*small", "*large", "line 6: *large names no anchor"),
        ("*small", "7", "line 6: << takes a mapping"),
        ("    count", "\tcount", "line 4: YAML is indented with spaces"),
        ("id: sweep", "id:\xa0sweep", "line 1: a no-break space"),
        ("count: 2", "count: \x00", "line 4: control characters"),
        ("count: 2", "count: !!python/name:os.getcwd ''", "line 4: the tag"),
        ("{A: b}", "{A: b}\n---\nid: other", "line 10: a second document"),
    ],
)
def test_an_error_names_the_line_and_the_field(old, new, message):
    assert get_error_detail(JOB.replace(old, new), ApplicationSpec).startswith(f"f.yaml, {message}")


def test_crlf_and_bom_are_accepted_and_latin_1_is_rejected():
    assert load_yaml(JOB.replace("\n", "\r\n").encode("utf-8-sig")).value == load_yaml(JOB).value
    assert "line 2: not UTF-8" in get_error_detail("a: 1\nb: é".encode("latin-1"))


def test_size_is_bounded_with_aliases_expanded():
    levels = [f"- &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 30)]
    assert "aliases expand past the limit" in get_error_detail("\n".join(["- &a0 []", *levels]))
    assert "over the limit of 10 bytes" in get_error_detail("a: " + "é" * 4, max_bytes=10)
    assert "names no anchor" in get_error_detail("&loop [*loop]")


@pytest.mark.parametrize(
    "text",
    [
        "[" * 500_000,
        "{a: " * 500_000,
        "- " * 500_000,
        "- &a0 x\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(200)),
    ],
    ids=["lists", "mappings", "blocks", "aliases"],
)
def test_depth_is_bounded(text):
    assert "nested too deeply: the limit is 100 levels" in get_error_detail(text)


@given(st.lists(JSON_VALUES, max_size=3), st.booleans(), st.sampled_from([None, 2, "\t"]))
def test_json_loads_as_json(value, ensure_ascii, indent):
    assert load_yaml(json.dumps(value, ensure_ascii=ensure_ascii, indent=indent)).value == value
