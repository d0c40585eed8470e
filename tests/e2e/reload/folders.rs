//! `features.d` and `custom.d`, across restarts and boots.

use std::{fs::File, io::Write as _, time::SystemTime};

use serde_json::json;

use super::{Site, start};
use crate::support::{Host, run};

const TOOL: &str = "etc/kubernetes/node-feature-discovery/features.d/tool";
const RULES: &str = "etc/kubernetes/node-feature-discovery/custom.d/rules";
const RULE: &str =
    "- {name: r, labelsTemplate: a.io/rule=1, matchFeatures: [feature: pci.device]}\n";
/// The labels of `TOOL` and `RULES`.
const LABELS: [&str; 2] = ["a.io/tool", "a.io/rule"];

impl Site {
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

    /// Has another file's label come and go, which takes as long as any other removal would.
    async fn outlast_a_removal(&self) {
        self.host.features("a.io/marker");
        self.until_label("a.io/marker", Some("true")).await;
        self.remove(&format!("{}/test", Host::FEATURES_DIR));
        self.until_label("a.io/marker", None).await;
    }

    async fn oneshot(&self) {
        run(self.command().arg("--oneshot")).await.ok();
    }

    /// As `tool > PATH` does.
    fn open(&self, path: &str) -> File {
        File::create(self.host.root.join(path)).unwrap()
    }
}

#[tokio::test]
async fn a_file_that_a_writer_has_open_keeps_its_labels_across_a_restart() {
    let site = Site::new().await;
    site.write_both();
    site.oneshot().await;
    site.until_both(Some("1")).await;

    let (mut tool, rules) = (site.open(TOOL), site.open(RULES));
    tool.write_all(b"a.io/half=wri").unwrap();
    site.oneshot().await;
    site.assert_both_stay().await;

    // Each write gives the writer ten seconds more.
    for file in [&tool, &rules] {
        file.set_modified(SystemTime::now()).unwrap();
    }
    let _worker = start(&mut site.command()).await;
    site.outlast_a_removal().await;
    site.assert_both_stay().await;
    assert_eq!(site.label("a.io/half").await, None);

    // One writer finishes, and the other never does.
    tool.write_all(b"tten\n").unwrap();
    drop(tool);
    site.until_label("a.io/half", Some("written")).await;
    site.until_both(None).await;
}

#[tokio::test]
async fn a_worker_with_no_saved_state_removes_nothing_that_an_open_file_could_give() {
    let site = Site::new().await;
    site.host.write(TOOL, "a.io/tool=1\n");
    let mut earlier = site.command();
    earlier.arg("--state-dir").arg(site.host.root.join("other"));
    run(earlier.arg("--oneshot")).await.ok();
    site.until_label("a.io/tool", Some("1")).await;

    let tool = site.open(TOOL);
    let _worker = start(&mut site.command()).await;
    site.until_warned("features.d/tool is being written").await;
    assert_eq!(site.label("a.io/tool").await.as_deref(), Some("1"));
    drop(tool);
    site.until_label("a.io/tool", None).await;
}

#[tokio::test]
async fn files_that_are_missing_or_empty_after_a_boot_keep_their_labels_for_five_minutes() {
    let site = Site::new().await;
    site.boot("first", 9000);
    site.write_both();
    site.oneshot().await;
    site.until_both(Some("1")).await;

    site.boot("second", 400);
    site.host.write(TOOL, "");
    site.remove(RULES);
    site.oneshot().await;
    site.assert_both_stay().await;

    site.boot("second", 600);
    let mut worker = start(&mut site.command()).await;
    site.until_warned("tool keeps what it gave before the machine booted")
        .await;
    site.outlast_a_removal().await;
    site.assert_both_stay().await;

    // The time runs out under a running worker.
    worker.kill().await;
    site.boot("second", 698);
    let _worker = start(&mut site.command()).await;
    site.until_both(None).await;
    assert!(!site.warnings().await.contains("booted"));
}

#[tokio::test]
async fn a_file_that_has_been_written_since_the_boot_gets_no_more_time_than_any_other() {
    let site = Site::new().await;
    site.boot("first", 9000);
    site.write_both();
    site.oneshot().await;
    site.until_both(Some("1")).await;

    site.boot("second", 20);
    site.remove(TOOL);
    let mut worker = start(&mut site.command()).await;
    site.host.write(TOOL, "a.io/new\n");
    site.until_label("a.io/tool", None).await;
    worker.kill().await;
    site.remove(TOOL);
    site.remove(RULES);
    site.oneshot().await;
    site.until_label("a.io/new", None).await;
    site.until_both(None).await;
}

#[tokio::test]
async fn state_that_names_no_boot_opens_and_the_uptime_tells_whether_there_was_one() {
    let site = Site::new().await;
    std::fs::create_dir_all(site.host.root.join(RULES).parent().unwrap()).unwrap();
    for (uptime, value) in [(30, Some("1")), (9000, None)] {
        let state = site.host.root.join(format!("state{uptime}"));
        for (source, saved) in [
            ("local", json!({"tool": ["a.io/tool=1\n"]})),
            ("custom", json!({"rules": [RULE]})),
        ] {
            let text = format!(r#"{{"version":1,"saved":{saved}}}"#);
            (site.host).write(&format!("state{uptime}/n0/discovery/{source}.json"), &text);
        }
        site.boot("any", uptime);
        run(site
            .command()
            .arg("--oneshot")
            .arg("--state-dir")
            .arg(state))
        .await
        .ok();
        site.until_both(value).await;
    }
}

#[tokio::test]
async fn a_rule_file_that_is_edited_into_a_mistake_keeps_its_labels_across_a_restart() {
    let site = Site::new().await;
    // In a file's first text, a template that does not parse costs only its own rule.
    let broken = "- {name: old, labelsTemplate: '{{'}\n";
    site.host.write(RULES, &format!("{RULE}{broken}"));
    let mut worker = start(&mut site.command()).await;
    site.until_label("a.io/rule", Some("1")).await;
    site.host
        .write(RULES, &format!("{broken}{}", RULE.replace('1', "2")));
    site.until_label("a.io/rule", Some("2")).await;

    for (text, cause) in [
        ("- {name: r, labelsTemplate: '{{ end }}'}", "labelsTemplate"),
        ("- {name: r, labels: {a.io/rule: a b}}", "cannot be a label"),
        ("- {matchFeatures: [feature: pci.devices]}", "pci.device?"),
        ("[]\n---\n- name: r", "only the first document"),
    ] {
        site.host.write(RULES, text);
        site.until_warned("rules keeps what it last gave").await;
        site.until_warned(cause).await;
    }
    worker.kill().await;
    let _worker = start(&mut site.command()).await;
    site.outlast_a_removal().await;
    assert_eq!(site.label("a.io/rule").await.as_deref(), Some("2"));

    site.host.write(RULES, "[]");
    site.until_label("a.io/rule", None).await;
}
