use std::{
    collections::BTreeMap,
    fmt::{Debug, Write as _},
    fs,
    io::Write as _,
    os::fd::AsRawFd as _,
};

use proptest::{prelude::*, test_runner::RngSeed};
use rustix::fs::{CWD, Mode, mkfifoat};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;

use super::*;

type Strings = BTreeMap<String, String>;

#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TestSettings {
    no_publish: bool,
    count: u8,
    classes: Vec<String>,
    labels: Strings,
    rules: Vec<TestRule>,
}

impl Default for TestSettings {
    fn default() -> Self {
        Self {
            no_publish: false,
            count: 10,
            classes: vec!["03".into()],
            labels: Strings::new(),
            rules: Vec::new(),
        }
    }
}

#[derive(Debug, PartialEq, Deserialize)]
struct TestRule {
    name: String,
    terms: Vec<String>,
}

fn decoded<T: DeserializeOwned>(text: impl AsRef<[u8]>) -> Result<Decoded<T>, Error> {
    parse("f", text.as_ref())?[0].decode()
}

fn value<T: DeserializeOwned>(text: impl AsRef<[u8]>) -> T {
    decoded(text).unwrap().value
}

fn error(text: impl AsRef<[u8]>) -> String {
    decoded::<TestSettings>(text).unwrap_err().to_string()
}

fn lines(warnings: &[impl ToString]) -> Vec<String> {
    warnings.iter().map(ToString::to_string).collect()
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "# é\ncount: 3\nlabels:\n  a: |\n    é\n    😀\n";
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        let text = format!("\u{feff}{clean}");
        text.encode_utf16().flat_map(unit).collect::<Vec<_>>()
    };
    let forms = [
        clean.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{clean}").into_bytes(),
        format!("%YAML 1.1\n---\n{clean}...\n").into_bytes(),
        format!("---\n# nothing\n---\n{clean}---\n").into_bytes(),
        format!("---\n\u{feff}{clean}").into_bytes(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        b"{\n\t\"count\":3,\n\t\"labels\":{\"a\":\"\\u00e9\\n\\ud83d\\ude00\\n\"}\n}".to_vec(),
    ];
    let expected: TestSettings = value(clean);
    assert_eq!(expected.labels["a"], "é\n😀\n");
    for form in forms {
        assert_eq!(parse("f", &form).unwrap().len(), 1);
        assert_eq!(value::<TestSettings>(&form), expected);
    }
    for empty in ["", "\u{feff}", "# a\r\n", "---\n---\n", "null"] {
        assert!(parse("f", empty.as_bytes()).unwrap().is_empty());
    }
}

#[test]
fn struct_keys_match_in_any_case_and_map_keys_are_exact() {
    let settings: TestSettings = value("NOPUBLISH: true\nLabels: {a: x, A: z}");
    assert!(settings.no_publish);
    assert_eq!(json!(settings.labels), json!({"a": "x", "A": "z"}));
}

#[test]
fn of_repeated_keys_the_one_that_go_takes_wins() {
    let settings: TestSettings = value("labels: {a: x}\nlabels: {b: x, b: z}\ncount: 1\nCount: 2");
    assert_eq!(json!(settings.labels), json!({"b": "z"}));
    assert_eq!(settings.count, 1);
}

#[test]
fn merges_apply_where_they_are_written_and_the_first_of_a_list_wins() {
    let maps: Vec<Strings> =
        value("[&a {k: a, a: a}, &b {k: b}, {<<: *a, k: c}, {k: c, <<: *b}, {<<: [*b, *a]}]");
    assert_eq!(
        json!(maps[2..]),
        json!([{"k": "c", "a": "a"}, {"k": "b"}, {"k": "b", "a": "a"}])
    );
}

#[test]
fn null_is_the_default_or_else_empty() {
    let blank = "noPublish:\ncount: ~\nclasses:\n#  - a\nlabels: null\nrules:";
    assert_eq!(value::<TestSettings>(blank), TestSettings::default());
    assert!(value::<TestSettings>("classes: []").classes.is_empty());

    let settings: TestSettings =
        value("count:\nrules: [{name: , terms: }]\nlabels: {a: , b: 'null'}");
    assert_eq!((settings.count, &*settings.rules[0].name), (10, ""));
    assert_eq!(json!(settings.labels), json!({"a": "", "b": "null"}));
    let optional: BTreeMap<String, Option<String>> = value("{a: , b: '', c: !!str null}");
    assert_eq!(json!(optional), json!({"a": null, "b": "", "c": "null"}));
}

#[test]
fn booleans_and_numbers_are_those_of_yaml_1_1() {
    assert_eq!(value::<Vec<bool>>("[yes, On, Y, TRUE]"), [true; 4]);
    assert_eq!(value::<Vec<bool>>("[no, OFF, n, False]"), [false; 4]);
    assert_eq!(
        value::<Vec<i64>>("[-12, +1_000, 0x1F, 010, 0o10, 0b11, 09, 1e3, 2.0, 0]"),
        [-12, 1000, 31, 8, 8, 3, 9, 1000, 2, 0]
    );
}

#[test]
fn unquoted_text_is_taken_as_written() {
    for text in "true yes 10 1.10 0300 03 0b40 1e3 0x10 .inf 2024-01-01".split(' ') {
        let document = format!("{text}: {text}");
        assert_eq!(json!(value::<Strings>(&document)), json!({text: text}));
        assert_eq!(value::<serde_json::Value>(&document), json!({text: text}));
    }
}

#[test]
fn in_a_config_unquoted_text_is_spelled_as_go_spells_it() {
    let cases = "yes=true N=false 10=10 1.10=1.1 1.0=1 0x10=16 0300=192 08=8 1_0=10 1e04=10000 \
                 3.14159265=3.1415927 0.0001=0.0001 0.00001=1e-05 0b40=0b40 1.2.3=1.2.3 \
                 1234e56=1234e56 2024-01-01=2024-01-01 'yes'=yes \"1.10\"=1.10";
    for (written, spelled) in cases.split(' ').filter_map(|case| case.split_once('=')) {
        let documents = parse("f", format!("{written}: {written}").as_bytes()).unwrap();
        let decoded = documents[0].decode_config::<Strings>(|_| false).unwrap();
        assert_eq!(json!(decoded.value), json!({spelled: spelled}));
        assert_eq!(
            decoded.ambiguous_scalars.is_empty(),
            written.trim_matches(['"', '\'']) == spelled
        );
    }
}

#[test]
fn text_that_nfd_reads_otherwise_is_pointed_out() {
    let text =
        "noPublish: yes\nclasses: [0300, '0300', 0b40, 12, true, 1.10, y, 0280]\nlabels: {off: a}";
    let ambiguous_scalars = decoded::<TestSettings>(text).unwrap().ambiguous_scalars;
    let by_nfd: Vec<_> = ambiguous_scalars.iter().map(|it| &it.by_nfd).collect();
    assert_eq!(by_nfd, ["192", "1.1", "true", "280", "false"]);
    let first = ambiguous_scalars[0].to_string();
    assert!(
        first.starts_with("f:2: classes[0]: 0300 is taken as written, but NFD reads it as 192")
    );
}

#[test]
fn an_unknown_key_is_reported_with_its_position_and_the_nearest_real_key() {
    let text = "noPublsh: 1\nrules:\n- name: a\n  terms: []\n  \"Term\\e\": {a: b}";
    assert_eq!(
        lines(&decoded::<TestSettings>(text).unwrap().unknown_keys),
        [
            "f:1: noPublsh: unknown key; the nearest real one is noPublish",
            r"f:5: rules[0].Term\u{1b}: unknown key; the nearest real one is rules[0].terms",
        ]
    );
    let skipped = decoded::<IgnoredAny>("a: b").unwrap().unknown_keys;
    assert!(skipped.is_empty());
    let skipped = decoded::<BTreeMap<String, Option<IgnoredAny>>>("a: b").unwrap();
    assert_eq!(lines(&skipped.unknown_keys), ["f:1: a: unknown key"]);
}

#[test]
fn an_error_is_one_line_with_file_line_path_and_cause() {
    let cases: [(&[u8], &str); 11] = [
        (
            b"\r\n\r\ncount: x",
            r#"f:3: count: expected a whole number, found "x""#,
        ),
        (b"count: 256", "f:1: count: the number is out of range"),
        (
            b"noPublish: \"a\\n\\e\"",
            r#"f:1: noPublish: expected true or false, found "a\n\u{1b}""#,
        ),
        (
            b"rules:\n- {name: a, terms: []}\n- terms: []",
            "f:3: rules[1]: name is required",
        ),
        (
            b"labels:\n  a:\n  - b",
            "f:2: labels.a: expected a string, found a list",
        ),
        (b"- a", "f:1: expected a map, found a list"),
        (b"a: b\nc: {{ .Name }}", "f:2: a key is a list or a map"),
        (b"a: &a [*a]", "f:1: an alias is inside"),
        (b"a: b\nc: \xe9", "f:2: this is not text"),
        (b"a: b\n\0\0c: d", "f:2: this is not text"),
        (b"a: b\n c: d", "f:2: "),
    ];
    for (text, start) in cases {
        let error = error(text);
        assert!(error.starts_with(start) && !error.contains('\n'), "{error}");
    }
}

#[test]
fn bad_bytes_are_refused_in_every_encoding_and_never_replaced() {
    let cases: [(&str, &[u8], usize); 6] = [
        ("Latin-1 after a UTF-8 mark", b"\xef\xbb\xbfa:\n\xe9", 2),
        ("UTF-8 cut short", b"a:\n\xc3", 2),
        ("UTF-16 with an odd length", b"\xff\xfea\0\n\0b", 2),
        ("UTF-16 with a lone surrogate", b"\xfe\xff\0\n\xd8\0\0a", 2),
        ("UTF-16 without a mark", b"a\0:\0", 1),
        ("UTF-32", b"\xff\xfe\0\0a\0\0\0", 1),
    ];
    for (name, bytes, line) in cases {
        let expected = format!("f:{line}: this is not text; save the file as UTF-8");
        assert_eq!(error(bytes), expected, "{name}");
    }
    assert_eq!(value::<Strings>("a: \u{fffd}")["a"], "\u{fffd}");
}

#[test]
fn a_syntax_error_points_to_a_no_break_space_above_it() {
    assert!(error("# \u{a0}\ncount:\u{a0}1\nlabels: {}").ends_with("line 2 has a no-break space"));
    assert!(!error("a: b\n c: d\ne: \u{a0}").contains("no-break"));
}

#[test]
fn indenting_with_tabs_is_named_as_the_cause() {
    for (text, line) in [
        ("labels:\n\ta: b", 2),
        ("labels:\r\n\r\n\ta: b\r\n\tc: d", 3),
        ("\tcount: 1\n\tlabels: {}", 1),
        ("labels:\n  a: b\n\tc: d", 3),
        ("labels:\n  a: b\n  \tc: d", 3),
        ("rules:\n\t- name: a", 2),
        ("rules:\n- name: a\n\tterms: []", 3),
        ("labels:\n  a: |\n\ttext", 3),
    ] {
        let expected = format!("f:{line}: YAML does not allow tabs for indentation; use spaces");
        assert_eq!(error(text), expected, "{text:?}");
    }
    assert!(!error("a: |\n  b\n  \tc\nd: e\n f: g").contains("tabs"));
}

#[test]
fn depth_and_aliases_are_limited() {
    let nested = |depth, inner| format!("{}{inner}{}", "[".repeat(depth), "]".repeat(depth));
    assert!(value::<serde_json::Value>(nested(tree::MAX_DEPTH, "a")).is_array());
    assert!(error(nested(tree::MAX_DEPTH + 1, "a")).contains("deeper than the limit"));
    assert!(error(nested(100_000, "a")).contains("limit"));
    let stacked = format!("- &a {}\n- {}", nested(40, "a"), nested(40, "*a"));
    assert!(error(stacked).contains("deeper than the limit"));

    let mut doubling = "- &0 a\n".to_owned();
    for level in 0..50 {
        writeln!(doubling, "- &{} [*{level}, *{level}]", level + 1).unwrap();
    }
    assert!(error(doubling).contains("aliases expand past the limit"));
}

#[test]
fn lists_are_flattened_into_their_objects() {
    let text = "kind: A\n---\nkind: List\nitems:\n- kind: B\n- kind: CList\n  items: [{}]\n---\n\
                {kind: List, items: }\n---\nkind: AllowList\n---\n[]";
    let objects = objects(parse("f", text.as_bytes()).unwrap());
    let kinds: Vec<_> = objects.iter().map(Document::kind).collect();
    assert_eq!(
        kinds,
        [Some("A"), Some("B"), Some("C"), Some("AllowList"), None]
    );
    assert_eq!(objects[1].position().to_string(), "f:5");
}

#[test]
fn a_pipe_is_read_but_one_without_a_writer_is_not_waited_for() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let writing = std::thread::spawn(move || writer.write_all(b"kind: A"));
    let documents = read(format!("/dev/fd/{}", reader.as_raw_fd()).as_ref()).unwrap();
    writing.join().unwrap().unwrap();
    assert_eq!(documents[0].kind(), Some("A"));

    let folder = tempfile::tempdir().unwrap();
    let fifo = folder.path().join("fifo");
    mkfifoat(CWD, &fifo, Mode::RWXU).unwrap();
    let error = read(&fifo).unwrap_err().to_string();
    assert!(
        error.ends_with("nothing was written to this pipe"),
        "{error}"
    );
}

#[test]
fn reading_stops_at_the_size_limit() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, vec![b' '; 1 << 20]).unwrap();
    assert!(read_bytes(file.path(), 1 << 20).is_ok());
    file.as_file().set_len(1 << 40).unwrap();
    let error = read_bytes(file.path(), 1 << 20).unwrap_err().to_string();
    assert!(error.ends_with("larger than the limit of 1 MiB"), "{error}");
}

fn is_one_line<T: Debug>(result: &Result<T, Error>) -> bool {
    !(result.as_ref()).is_err_and(|error| error.to_string().contains(char::is_control))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn json_reads_back_as_it_was_written(
        map in prop::collection::btree_map(any::<String>(), any::<String>(), 0..5),
    ) {
        prop_assert_eq!(value::<Strings>(json!(map).to_string()), map);
    }

    #[test]
    fn any_text_gives_a_value_or_a_one_line_error(
        text in r#"(count|rules|labels|: |- |\n|  |&a |\*a|<<|[\[\]{},"'|>#!?é\t]|0x|---){0,20}"#,
    ) {
        let documents = parse("f", text.as_bytes());
        prop_assert!(is_one_line(&documents));
        for document in documents.into_iter().flatten() {
            prop_assert!(is_one_line(&document.decode::<TestSettings>()));
        }
    }
}
