//! `features.d` and `custom.d`, across restarts and boots.

use std::{fs::File, io::Write as _, time::SystemTime};

use serde_json::json;

use super::{Fixture, start};
use crate::support::{Host, run};

const TOOL: &str = "etc/kubernetes/node-feature-discovery/features.d/tool";
const RULES: &str = "etc/kubernetes/node-feature-discovery/custom.d/rules";
const RULE: &str =
    "- {name: r, labelsTemplate: a.io/rule=1, matchFeatures: [feature: pci.device]}\n";
/// The labels of `TOOL` and `RULES`.
const LABELS: [&str; 2] = ["a.io/tool", "a.io/rule"];

impl Fixture {
    fn write_both(&self) {
        self.host.write(TOOL, "a.io/tool=1\n");
        self.host.write(RULES, RULE);
    }

    fn boot(&self, id: &str, uptime: u32) {
        self.host.write("proc/sys/kernel/random/boot_id", id);
        (self.host).write("proc/uptime", &format!("{uptime}.25 0.00\n"));
    }

    async fn until_both(&self, value: Option<&str>) {
        for key in LABELS {
            self.until_label(key, value).await;
        }
    }

    async fn assert_both_stay(&self) {
        for key in LABELS {
            assert_eq!(self.label(key).await.as_deref(), Some("1"), "{key}");
        }
    }

    /// Adds and removes another file's label. By the time that it is gone, any other pending
    /// removal would have happened too.
    async fn wait_for_pending_removals(&self) {
        self.host.write_features("a.io/marker");
        self.until_label("a.io/marker", Some("true")).await;
        self.remove(&format!("{}/test", Host::FEATURES_DIR));
        self.until_label("a.io/marker", None).await;
    }

    async fn oneshot(&self) {
        run(self.command().arg("--oneshot")).await.ok();
    }

    /// Truncates the file and keeps it open, as `tool > PATH` does.
    fn open(&self, path: &str) -> File {
        File::create(self.host.root.join(path)).unwrap()
    }
}

#[tokio::test]
async fn a_file_that_a_writer_has_open_keeps_its_labels_across_a_restart() {
    let fixture = Fixture::new().await;
    fixture.write_both();
    fixture.oneshot().await;
    fixture.until_both(Some("1")).await;

    let (mut tool, rules) = (fixture.open(TOOL), fixture.open(RULES));
    tool.write_all(b"a.io/half=wri").unwrap();
    fixture.oneshot().await;
    fixture.assert_both_stay().await;

    // The worker waits ten seconds from a file's last write, so renew that time.
    for file in [&tool, &rules] {
        file.set_modified(SystemTime::now()).unwrap();
    }
    let _worker = start(&mut fixture.command()).await;
    fixture.wait_for_pending_removals().await;
    fixture.assert_both_stay().await;
    assert_eq!(fixture.label("a.io/half").await, None);

    // One writer finishes, and the other never does.
    tool.write_all(b"tten\n").unwrap();
    drop(tool);
    fixture.until_label("a.io/half", Some("written")).await;
    fixture.until_both(None).await;
}

#[tokio::test]
async fn a_worker_with_no_saved_state_removes_nothing_that_an_open_file_could_give() {
    let fixture = Fixture::new().await;
    fixture.host.write(TOOL, "a.io/tool=1\n");
    let mut earlier = fixture.command();
    earlier
        .arg("--state-dir")
        .arg(fixture.host.root.join("other"));
    run(earlier.arg("--oneshot")).await.ok();
    fixture.until_label("a.io/tool", Some("1")).await;

    let tool = fixture.open(TOOL);
    let _worker = start(&mut fixture.command()).await;
    fixture
        .until_warned("features.d/tool is being written")
        .await;
    assert_eq!(fixture.label("a.io/tool").await.as_deref(), Some("1"));
    drop(tool);
    fixture.until_label("a.io/tool", None).await;
}

#[tokio::test]
async fn files_that_are_missing_or_empty_after_a_boot_keep_their_labels_for_five_minutes() {
    let fixture = Fixture::new().await;
    fixture.boot("first", 9000);
    fixture.write_both();
    fixture.oneshot().await;
    fixture.until_both(Some("1")).await;

    fixture.boot("second", 400);
    fixture.host.write(TOOL, "");
    fixture.remove(RULES);
    fixture.oneshot().await;
    fixture.assert_both_stay().await;

    fixture.boot("second", 600);
    let mut worker = start(&mut fixture.command()).await;
    fixture
        .until_warned("tool keeps what it gave before the machine booted")
        .await;
    fixture.wait_for_pending_removals().await;
    fixture.assert_both_stay().await;

    // The five minutes run out while a worker is running.
    worker.kill().await;
    fixture.boot("second", 698);
    let _worker = start(&mut fixture.command()).await;
    fixture.until_both(None).await;
    assert!(!fixture.warnings().await.contains("booted"));
}

#[tokio::test]
async fn a_file_written_since_the_boot_gets_no_grace_period() {
    let fixture = Fixture::new().await;
    fixture.boot("first", 9000);
    fixture.write_both();
    fixture.oneshot().await;
    fixture.until_both(Some("1")).await;

    fixture.boot("second", 20);
    fixture.remove(TOOL);
    let mut worker = start(&mut fixture.command()).await;
    fixture.host.write(TOOL, "a.io/new\n");
    fixture.until_label("a.io/tool", None).await;
    worker.kill().await;
    fixture.remove(TOOL);
    fixture.remove(RULES);
    fixture.oneshot().await;
    fixture.until_label("a.io/new", None).await;
    fixture.until_both(None).await;
}

#[tokio::test]
async fn saved_state_without_a_boot_id_loads_and_the_uptime_detects_a_reboot() {
    let fixture = Fixture::new().await;
    std::fs::create_dir_all(fixture.host.root.join(RULES).parent().unwrap()).unwrap();
    for (uptime, value) in [(30, Some("1")), (9000, None)] {
        let state = fixture.host.root.join(format!("state{uptime}"));
        for (source, saved) in [
            ("local", json!({"tool": ["a.io/tool=1\n"]})),
            ("custom", json!({"rules": [RULE]})),
        ] {
            let text = format!(r#"{{"version":1,"saved":{saved}}}"#);
            (fixture.host).write(&format!("state{uptime}/n0/discovery/{source}.json"), &text);
        }
        fixture.boot("any", uptime);
        run(fixture
            .command()
            .arg("--oneshot")
            .arg("--state-dir")
            .arg(state))
        .await
        .ok();
        fixture.until_both(value).await;
    }
}

#[tokio::test]
async fn a_rule_file_with_a_bad_edit_keeps_its_labels_across_a_restart() {
    let fixture = Fixture::new().await;
    // When a file is first loaded, a template that does not parse disables only its own rule.
    let broken = "- {name: old, labelsTemplate: '{{'}\n";
    fixture.host.write(RULES, &format!("{RULE}{broken}"));
    let mut worker = start(&mut fixture.command()).await;
    fixture.until_label("a.io/rule", Some("1")).await;
    fixture
        .host
        .write(RULES, &format!("{broken}{}", RULE.replace('1', "2")));
    fixture.until_label("a.io/rule", Some("2")).await;

    for (text, cause) in [
        ("- {name: r, labelsTemplate: '{{ end }}'}", "labelsTemplate"),
        ("- {name: r, labels: {a.io/rule: a b}}", "cannot be a label"),
        ("- {matchFeatures: [feature: pci.devices]}", "pci.device?"),
        ("[]\n---\n- name: r", "only the first document"),
    ] {
        fixture.host.write(RULES, text);
        fixture.until_warned("rules keeps what it last gave").await;
        fixture.until_warned(cause).await;
    }
    worker.kill().await;
    let _worker = start(&mut fixture.command()).await;
    fixture.wait_for_pending_removals().await;
    assert_eq!(fixture.label("a.io/rule").await.as_deref(), Some("2"));

    fixture.host.write(RULES, "[]");
    fixture.until_label("a.io/rule", None).await;
}
