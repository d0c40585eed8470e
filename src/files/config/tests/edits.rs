//! Which edits replace the last good config.

use std::io;

use super::*;

const GOOD: &str = "core:\n  sleepInterval: 15s\n  sources:\n  - pci\n";

fn file(required: bool) -> ConfigSource {
    let path = "/etc/conf".into();
    ConfigSource { path, required }
}

/// Why `new` does not replace `old`, if it does not.
fn refusal(old: &str, new: &str) -> Option<String> {
    let source = file(true);
    let stored = LastGood::new(&source.path, old);
    let live = edit::apply::<Config>(&source, Ok(new.into()), Some(&stored)).unwrap();
    let in_force = if live.error.is_some() { old } else { new };
    let expected = parse::<Config>("", in_force.as_bytes()).unwrap();
    assert_eq!(*live.value, expected.unwrap_or_default().value);
    assert_eq!(live.last_good, Some(LastGood::new(&source.path, in_force)));
    live.error
}

#[test]
fn a_mistake_is_refused_in_an_edit_and_tolerated_if_it_is_not_new() {
    for (text, cause) in [
        (
            "core: {sleepIntervl: 1s}",
            "/etc/conf:1: core.sleepIntervl: unknown key; the nearest real one is \
             core.sleepInterval; correct or remove the key",
        ),
        ("core: {}\n---\nsources: {}", "3: only the first document"),
        ("core: {}\ncore: {}", "2: core: is written twice"),
        ("core: {noPublish: }", "noPublish: has no value"),
        ("sources: {pci: {deviceClassWhitelist: }}", "write []"),
        ("core: {sources: [pic]}", "no source pic; correct or remove"),
        ("", "the file is empty; to get the defaults, write {}"),
        ("# core: {}\n", "the file is empty"),
    ] {
        let error = refusal(GOOD, text).unwrap_or_default();
        assert!(error.contains(cause), "{text}: {error}");
        assert_eq!(refusal(text, &format!("# moved down\n{text}")), None);
        assert_eq!(refusal(text, GOOD), None);
        let first = edit::apply::<Config>(&file(true), Ok(text.into()), None);
        assert_eq!(first.unwrap().error, None);
    }
}

#[test]
fn an_old_mistake_does_not_excuse_another() {
    let error = refusal("a: 1", "a: 1\nb: 2").unwrap();
    assert!(error.contains("2: b: unknown key"), "{error}");
    assert!(refusal("core: {sources: [x]}", "core: {sources: [x, x]}").is_some());
}

#[test]
fn a_section_with_no_value_and_an_overridden_merge_are_no_mistakes() {
    let merged = "core: {<<: {noPublish: true}, noPublish: false}";
    for text in ["{}", "core:\nsources:\n  pci:\n", merged] {
        assert_eq!(refusal(GOOD, text), None, "{text}");
    }
}

#[test]
fn a_file_that_is_cut_off_inside_a_line_is_refused() {
    let cut = "core:\n  sleepInterval: 1";
    assert!(refusal(GOOD, cut).unwrap().contains("cut off"));
    for edited in [&format!("{cut}\n"), &format!("{cut}5s"), GOOD.trim_end()] {
        assert_eq!(refusal(GOOD, edited), None, "{edited}");
    }
    assert_eq!(refusal(&format!("{cut}5"), cut), None);
}

#[test]
fn a_missing_file_is_an_error_unless_it_is_optional_and_had_only_defaults() {
    let missing = |required, old| {
        let source = file(required);
        let (file, cause) = ("".into(), io::ErrorKind::NotFound.into());
        let stored = LastGood::new(&source.path, old);
        let live = edit::apply::<Config>(&source, Err(Error::Read { file, cause }), Some(&stored));
        live.unwrap().error
    };
    assert!(missing(false, GOOD).unwrap().contains("the file is gone"));
    assert!(missing(true, "{}").is_some());
    assert_eq!(missing(false, "{}"), None);
}

#[test]
fn a_stored_config_counts_only_if_it_is_from_the_same_path_and_can_be_read() {
    for (path, text, counts) in [
        ("/etc/./conf", GOOD, true),
        ("/etc/other", GOOD, false),
        ("/etc/conf", "core: 1", false),
    ] {
        let stored = LastGood::new(Path::new(path), text);
        let apply = |new: &str| edit::apply::<Config>(&file(true), Ok(new.into()), Some(&stored));
        assert_eq!(apply("core: [").is_ok(), counts);
        assert_eq!(apply("stray: 1").unwrap().error.is_some(), counts);
    }
}

#[test]
fn the_stored_form_is_a_path_and_a_text() {
    let stored = serde_json::from_str(r#"{"path":"/etc/conf","text":"{}\n"}"#);
    assert_eq!(stored.ok(), Some(LastGood::new(&file(true).path, "{}\n")));
}
