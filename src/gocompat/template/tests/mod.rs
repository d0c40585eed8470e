mod errors;
mod functions;
mod language;
mod limits;

use serde_json::json;

use super::{Data, Template, TemplateError};

fn data() -> Data {
    let gpu = json!({"class": "0300", "vendor": "10de", "device": "20b0"});
    let nic = json!({"class": "0200", "vendor": "8086", "device": "1572"});
    let mut shared_gpu = gpu.clone();
    shared_gpu["sriov_totalvfs"] = json!("16");
    serde_json::from_value(json!({
        "cpu": {"cpuid": [{"Name": "AVX"}, {"Name": "AVX2"}]},
        "pci": {"device": [shared_gpu, nic, gpu], "none": []},
    }))
    .unwrap()
}

fn render(source: &str) -> Result<String, TemplateError> {
    Template::compile(source)?.render(&data()).text
}

#[track_caller]
fn check(cases: &[(&str, &str)]) {
    for (source, expected) in cases {
        assert_eq!(render(source).as_deref(), Ok(*expected), "{source}");
    }
}

#[track_caller]
fn check_fails(source: &str, cause: &str) {
    let shown = crate::text::shorten(source, 200);
    let error = render(source).map(|text| text.len()).expect_err(&shown);
    assert!(error.to_string().contains(cause), "{shown}: {error}");
    assert!(!shown.contains("Sprig's function"), "{shown}");
}

#[test]
fn a_template_is_shared_between_threads_and_keeps_nothing_between_renders() {
    let source = r#"{{ $d := dict }}{{ len $d }}{{ set $d "k" (len .pci.device) }}"#;
    let template = Template::compile(source).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                for _ in 0..2 {
                    assert_eq!(template.render(&data()).text.unwrap(), "0map[k:3]");
                }
            });
        }
    });
}

#[test]
fn keys_and_values_come_in_key_order() {
    let source = r#"{{ $d := dict "b" 1 "c" 2 "a" 3 }}{{ keys $d }}{{ values $d }}"#;
    check(&[(source, "[a b c][3 1 2]")]);
}

#[test]
fn trimming_takes_only_ascii_white_space() {
    check(&[("\u{a0} {{- 1 -}} \u{a0}", "\u{a0}1\u{a0}")]);
}

#[test]
fn the_manual_names_every_function() {
    let manual = include_str!("../../../../docs/templates.md");
    for name in super::functions::names().chain(super::functions::unsupported_names()) {
        assert!(manual.contains(&format!("`{name}`")), "{name}");
    }
}
