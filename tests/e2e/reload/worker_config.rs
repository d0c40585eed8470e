//! The worker's own config file.

use super::{Fixture, start, until_metric};
use crate::support::{feature, run};

const FILE: &str = "worker.yaml";
const BY_VENDOR: &str = "sources:\n  pci:\n    deviceLabelFields: [vendor]\n";
const TYPO: &str = "sources:\n  pci:\n    deviceLabelField: [vendor]\n";
const TYPO_ERROR: &str = "worker.yaml:3: sources.pci.deviceLabelField: unknown key; the nearest \
                          real one is sources.pci.deviceLabelFields";

impl Fixture {
    fn with_config(&self, file: &str) -> tokio::process::Command {
        let mut command = self.command();
        command.arg("--config").arg(self.host.root.join(file));
        command
    }
}

#[tokio::test]
async fn a_bad_edit_patches_no_node_and_is_reported_until_it_is_fixed() {
    let fixture = Fixture::new().await;
    let label = feature("pci-10de.present");
    fixture.host.write(FILE, BY_VENDOR);
    let worker = start(&mut fixture.with_config(FILE)).await;
    fixture.until_label(&label, Some("true")).await;
    until_metric(&worker, "worker_config_error 0").await;
    fixture.master.idle().await;

    let audit = fixture.cluster.audit().await;
    let with = |more: &str| format!("{BY_VENDOR}{more}\n");
    for (text, cause) in [
        (TYPO.into(), TYPO_ERROR),
        (with("core: {sleepInterval: soon}"), "expected a duration"),
        (BY_VENDOR.replace("vendor", "vendr"), "the fields are"),
        (with("core: {labelSources: [pic]}"), "core.labelSources"),
        (with("core: {featureSources: [al]}"), "core.featureSources"),
        (with("    deviceClassWhitelist:"), "has no value"),
        (with("    deviceClassWhitelist: [o3]"), "matches no device"),
        (with("  custom: [labelsTemplate: '{{']"), "labelsTemplate"),
        (with("sources: {}"), "is written twice"),
        (format!("{{}}\n---\n{BY_VENDOR}"), "only the first document"),
        (String::new(), "the file is empty"),
    ] {
        fixture.host.write(FILE, &text);
        fixture.until_warned(cause).await;
        until_metric(&worker, "worker_config_error 1").await;
    }
    fixture.remove(FILE);
    fixture.until_warned("n0: the last good config stays").await;
    fixture.until_warned("the file is gone").await;
    fixture.master.idle().await;
    assert_eq!(audit.nodes().await, [""; 0]);
    let log = worker.log();
    assert_eq!(log.matches(TYPO_ERROR).count(), 1, "{log}");

    fixture.host.write(FILE, "{}");
    fixture.until_label(&label, None).await;
    worker.until_logged("reloaded the config").await;
    until_metric(&worker, "worker_config_error 0").await;
    assert!(!fixture.warnings().await.contains(FILE));
}

#[tokio::test]
async fn a_worker_that_starts_on_a_bad_edit_runs_on_the_last_good_config() {
    let fixture = Fixture::new().await;
    let label = feature("pci-10de.present");
    fixture.host.write(FILE, "{}");
    let mut worker = start(&mut fixture.with_config(FILE)).await;
    fixture.host.write(FILE, BY_VENDOR);
    fixture.until_label(&label, Some("true")).await;
    fixture.master.idle().await;

    let audit = fixture.cluster.audit().await;
    for (text, cause) in [
        (Some(TYPO), TYPO_ERROR),
        (Some("sources: ["), "unclosed bracket"),
        (Some("# nothing"), "the file is empty"),
        (None, "the file is gone"),
    ] {
        worker.kill().await;
        match text {
            Some(text) => fixture.host.write(FILE, text),
            None => fixture.remove(FILE),
        }
        run(fixture.with_config(FILE).arg("--oneshot")).await.ok();
        worker = start(&mut fixture.with_config(FILE)).await;
        fixture.until_warned(cause).await;
        until_metric(&worker, "worker_config_error 1").await;
    }
    fixture.master.idle().await;
    assert_eq!(audit.nodes().await, [""; 0]);

    fixture.host.write(FILE, "{}");
    fixture.until_label(&label, None).await;
    until_metric(&worker, "worker_config_error 0").await;
}

#[tokio::test]
async fn without_a_saved_config_an_unknown_key_is_a_warning_and_a_syntax_error_is_fatal() {
    let fixture = Fixture::new().await;
    fixture.host.write("other.yaml", BY_VENDOR);
    run(fixture.with_config("other.yaml").arg("--oneshot"))
        .await
        .ok();
    fixture.host.write(FILE, "sources: [");
    (run(&mut fixture.with_config(FILE)).await).fails(1, &["worker.yaml:1"]);

    fixture.host.write(FILE, TYPO);
    let worker = start(&mut fixture.with_config(FILE)).await;
    fixture
        .until_label(&feature("pci-10de.present"), None)
        .await;
    fixture.until_warned(TYPO_ERROR).await;
    until_metric(&worker, "worker_config_error 0").await;

    // An unknown key that was there from the start does not block later edits.
    (fixture.host).write(FILE, &format!("{TYPO}  custom: [labels: {{rack: r1}}]"));
    fixture.until_label(&feature("rack"), Some("r1")).await;
}

#[tokio::test]
async fn a_saved_config_of_version_1_loads_and_a_damaged_one_is_replaced() {
    const STORED: &str = "var/lib/nodemark/n0/config/worker.json";
    let fixture = Fixture::new().await;
    let saved = serde_json::json!({"path": fixture.host.root.join(FILE), "text": BY_VENDOR});
    (fixture.host).write(STORED, &format!(r#"{{"version":1,"saved":{saved}}}"#));
    fixture.host.write(FILE, TYPO);
    let mut worker = start(&mut fixture.with_config(FILE)).await;
    fixture
        .until_label(&feature("pci-10de.present"), Some("true"))
        .await;

    worker.kill().await;
    fixture.host.write(STORED, "{");
    fixture.host.write(FILE, "{}");
    let _worker = start(&mut fixture.with_config(FILE)).await;
    fixture.until_warned("config/worker.json are ignored").await;
    fixture
        .until_label(&feature("pci-10de.present"), None)
        .await;
}
