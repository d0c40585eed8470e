//! What fails, and how it says so.

use super::{Template, check_fails, render};

fn compile_error(source: &str) -> String {
    Template::compile(source).expect_err(source).to_string()
}

#[test]
fn a_function_that_sprig_has_is_unsupported_even_in_a_branch_not_taken() {
    let error = Template::compile("\n{{ if false }}{{ len (now).x }}{{ end }}").unwrap_err();
    let expected = r#"line 2: Sprig's function "now" is not supported"#;
    assert_eq!(error.to_string(), expected);
}

#[test]
fn a_function_that_nfd_lacks_too_is_a_mistake() {
    check_fails("{{ env `HOME` }}", r#"function "env" is not defined"#);
    check_fails("{{ now }}{{ toYaml . }}", r#""toYaml" is not defined"#);
    assert_eq!(
        compile_error(r#"{{ define "unused" }}{{ 1 | trimsufix }}{{ end }}"#),
        r#"line 1: function "trimsufix" is not defined; did you mean "trimSuffix"?"#
    );
}

#[test]
fn bad_syntax_fails_to_compile_and_names_its_line() {
    for (source, cause) in [
        ("{{ end }}b=1", "unexpected end"),
        ("{{ range . }}\n", "this range has no end"),
        ("{{ if 1 }}{{ else }}{{ else }}{{ end }}", "unexpected else"),
        ("{{ range . }}{{ else if 1 }}{{ end }}", "cannot follow"),
        ("{{ if 1 }}{{ define `a` }}{{ end }}{{ end }}", "inside"),
        (
            "{{ block `a` 1 }}x{{ end }}{{ define `a` }}y{{ end }}",
            "twice",
        ),
        ("{{ break }}", "inside a range"),
        ("{{ with $a := 1 }}{{ end }}{{ $a }}", "$a is not defined"),
        ("{{ .pci.sub-class }}", "use index"),
        ("{{ 1 | 2 }}", "a function must follow"),
        ("{{ 08 }}", "not a number"),
        (r#"{{ "\d" }}"#, "unknown escape"),
        (r#"{{ "a }}"#, "not closed"),
        ("{{ 1", "not closed"),
        ("{{/* a", "not closed"),
        ("{{ }}", "empty command"),
    ] {
        let error = compile_error(&format!("a=1\n{{{{- /* \n */}}}}{source}"));
        assert!(error.starts_with("line 3: "), "{source}: {error}");
        assert!(error.contains(cause), "{source}: {error}");
    }
}

#[test]
fn what_fails_in_go_fails() {
    for (source, cause) in [
        (
            "\n\n{{ .usb.device }}",
            r#"line 3: map has no entry for key "usb""#,
        ),
        (
            "{{ range .pci.device }}{{ .sriov_totalvfs }}{{ end }}",
            "no entry",
        ),
        ("{{ .pci.device.class }}", "has no field class"),
        ("{{ index .pci.device 3 }}", "3 is out of range"),
        ("{{ template `a` }}", "is not defined"),
        ("{{ range `a` }}{{ end }}", "cannot range over string"),
        ("{{ gt `16` 8 }}", "cannot compare string with int"),
        ("{{ eq 1 1.0 }}", "cannot compare"),
        (
            "{{ upper 1 }}",
            "upper: argument 1 must be a string, not int",
        ),
        ("{{ repeat (add 1 1) `a` }}", "not int64"),
        ("{{ repeat -1 `a` }}", "negative"),
        ("{{ hasKey (index .pci.device 0) `a` }}", "must be a dict"),
        ("{{ slice `abc` 1 }}", "must be a list"),
        ("{{ trunc 1 }}", "want 2, got 1"),
        ("{{ substr 2 1 `abc` }}", "out of range"),
        ("{{ div 1 0 }}", "division by zero"),
        ("{{ divf 1 0 }}", "division by zero"),
        ("{{ chunk 0 (list 1) }}", "above 0"),
        ("{{ call 1 }}", "must be a function"),
        ("{{ mustRegexMatch `(` `a` }}", "invalid regular expression"),
        ("{{ mustFromJson `{` }}", "EOF"),
        (
            "{{ semver `5.14.0-1.el9.x86_64` }}",
            "not a semantic version",
        ),
        ("{{ semverCompare `>>1` `1` }}", "not a version constraint"),
    ] {
        check_fails(source, cause);
    }
}

#[test]
fn what_cannot_be_as_in_go_fails() {
    for (source, cause) in [
        ("{{ trunc 1 `é` }}", "split a character"),
        ("{{ b64dec `/w==` }}", "not UTF-8"),
        ("{{ b64dec `a` }}", "invalid length"),
        ("{{ printf `%x` 1.5 }}", "not supported"),
        (r#"{{ fromJson `"\ud800"` }}"#, "hex escape"),
        ("{{ merge (dict 1 .pci) (dict 1 .cpu) }}", "not supported"),
        (
            "{{ semverCompare `1||2 - 3` `5` }}",
            "not a version constraint",
        ),
    ] {
        check_fails(source, cause);
    }
}

#[test]
fn an_error_is_one_short_line() {
    let error = render(r#"{{ fail (repeat 5000 "a\n") }}"#).unwrap_err();
    let text = error.to_string();
    assert!(text.starts_with(r"line 1: fail: a\na\n"), "{text}");
    assert!(text.len() < 500 && !text.contains('\n'), "{text}");
}
